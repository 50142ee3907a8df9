// Operators that only rearrange or repeat elements: each body is a bare Load.

#include "ops/library/common/support.h"

namespace smalti::internal::inline ops {
namespace {

/// `shape` has as many elements as the input. Runs of dimensions with equal products are matched
/// up first, which keeps the indices short even where sizes are symbolic.
Array view(const Array& input, const Shape& shape) {
  if (shape == input.shape) return input;
  return input.builder->map(input.type, shape, [&](const Exprs& axes) {
    Exprs indices;
    size_t done = 0;
    const auto match = [&](size_t end, size_t inputEnd) {
      const Expr offset = flatten(part(axes, done, end), part(shape, done, end));
      indices = join(indices, unflatten(offset, part(input.shape, indices.size(), inputEnd)));
      done = end;
    };
    for (size_t end = 1; end < shape.size(); ++end) {
      const Expr elements = product(part(shape, done, end));
      Expr inputElements = 1;
      for (size_t inputEnd = indices.size() + 1; inputEnd < input.shape.size(); ++inputEnd) {
        inputElements = inputElements * input.shape[inputEnd - 1];
        if (inputElements != elements) continue;
        match(end, inputEnd);
        break;
      }
    }
    match(shape.size(), input.shape.size());
    return input(indices);
  });
}

void checkBlock(const Array& input, int64_t block) {
  checkRank(input, "input", 4, 4);
  if (block < 1 || block > 1 << 20) invalidInput("the block size is {}", block);
}

}  // namespace

Array reshape(const Array& input, Exprs sizes, bool allowZero) {
  GraphBuilder& builder = *input.builder;
  const std::string complaint =
      fmt::format("cannot reshape {} to {}", toString(input.shape), toString(sizes));
  Expr* inferred = nullptr;
  Expr known = 1;
  for (size_t i = 0; i < sizes.size(); ++i) {
    const bool canCopy = i < input.shape.size();
    if (sizes[i] == -1 && !inferred) {
      inferred = &sizes[i];
      continue;
    }
    if (sizes[i] == 0 && !allowZero && canCopy) sizes[i] = input.shape[i];
    if (!canCopy || sizes[i] != input.shape[i])
      builder.require(sizes[i] >= (allowZero ? 0 : 1), "{}", complaint);
    known = known * sizes[i];
  }
  const Expr elements = product(input.shape);
  if (inferred) {
    builder.require(known > 0, "{}", complaint);
    *inferred = elements / known;
  }
  sameSize(builder, product(sizes), elements, [&] { return std::string(complaint); });
  return view(input, sizes);
}

Array flattenAt(const Array& input, int64_t axis) {
  const int position = axis == input.rank() ? input.rank() : checkedAxis(axis, input.rank());
  return view(input,
              {product(part(input.shape, 0, position)), product(part(input.shape, position))});
}

Array squeeze(const Array& input, const std::optional<Integers>& axes) {
  const std::vector<int> chosen = checkedAxes(axes.value_or(Integers{}), input.rank());
  Shape shape;
  std::vector<int> kept;
  for (int i = 0; i < input.rank(); ++i) {
    const Expr& size = input.shape[i];
    if (axes ? std::count(chosen.begin(), chosen.end(), i) > 0 : size == 1) {
      input.builder->require(equal(size, 1), "axis {} of {} is not 1", i, toString(input.shape));
      continue;
    }
    if (!axes) input.builder->assumeNotOne(size);
    shape.push_back(size);
    kept.push_back(i);
  }
  return input.builder->map(input.type, shape, [&](const Exprs& i) {
    Exprs indices(input.rank(), 0);
    for (size_t k = 0; k < kept.size(); ++k) indices[kept[k]] = i[k];
    return input(indices);
  });
}

Array unsqueeze(const Array& input, const Integers& axes) {
  std::vector<int> positions = checkedAxes(axes, input.rank() + static_cast<int>(axes.size()));
  std::sort(positions.begin(), positions.end());
  Shape shape = input.shape;
  for (int position : positions) shape = inserted(shape, position, 1);
  return input.builder->map(input.type, shape, [&](Exprs i) {
    for (size_t k = positions.size(); k-- > 0;) i = without(i, positions[k]);
    return input(i);
  });
}

Array transpose(const Array& input, Integers permutation) {
  if (permutation.empty()) {
    for (int i = input.rank(); i-- > 0;) permutation.push_back(i);
  }
  if (permutation.size() != input.rank()) {
    invalidInput("the permutation has {} entries, input {} has rank {}", permutation.size(),
                 toString(input.shape), input.rank());
  }
  const std::vector<int> sources = checkedAxes(permutation, input.rank());
  const Shape shape = mapped(sources, [&](int source) { return input.shape[source]; });
  return input.builder->map(input.type, shape, [&](const Exprs& i) {
    Exprs indices(i.size());
    for (size_t k = 0; k < i.size(); ++k) indices[sources[k]] = i[k];
    return input(indices);
  });
}

Array expand(const Array& input, const Shape& shape) {
  for (const Expr& size : shape) {
    input.builder->require(size >= 0, "shape {} has a negative dimension", toString(shape));
  }
  const Shape result = broadcastShapes(*input.builder, input.shape, shape);
  if (result == input.shape) return input;
  return input.builder->map(input.type, result,
                            [&](const Exprs& i) { return broadcastAt(input, i); });
}

Array tile(const Array& input, const Exprs& repeats) {
  const std::string complaint =
      fmt::format("cannot repeat {} by {}", toString(input.shape), toString(repeats));
  if (repeats.size() != input.rank()) invalidInput("{}", complaint);
  Shape shape;
  for (int k = 0; k < input.rank(); ++k) {
    input.builder->require(repeats[k] >= 0, "{}", complaint);
    shape.push_back(input.shape[k] * repeats[k]);
  }
  return input.builder->map(input.type, shape, [&](Exprs i) {
    for (int k = 0; k < input.rank(); ++k) i[k] = i[k] % input.shape[k];
    return input(i);
  });
}

Array depthToSpace(const Array& input, int64_t block, bool channelsFirst) {
  checkBlock(input, block);
  const Shape& from = input.shape;
  const int64_t area = block * block;
  input.builder->require(equal(from[1] % area, 0), "the channels of {} are not a multiple of {}",
                         toString(from), area);
  const Shape shape{from[0], from[1] / area, from[2] * block, from[3] * block};
  return input.builder->map(input.type, shape, [&](const Exprs& i) {
    const Expr phase = i[2] % block * block + i[3] % block;
    return input({i[0], channelsFirst ? i[1] * area + phase : phase * shape[1] + i[1], i[2] / block,
                  i[3] / block});
  });
}

Array spaceToDepth(const Array& input, int64_t block, bool channelsFirst) {
  checkBlock(input, block);
  const Shape& from = input.shape;
  const int64_t area = block * block;
  input.builder->require(equal(from[2] % block, 0) & equal(from[3] % block, 0),
                         "blocks of {} do not tile {}", block, toString(from));
  const Shape shape{from[0], from[1] * area, from[2] / block, from[3] / block};
  return input.builder->map(input.type, shape, [&](const Exprs& i) {
    const Expr channel = channelsFirst ? i[1] / area : i[1] % from[1];
    const Expr phase = channelsFirst ? i[1] % area : i[1] / from[1];
    return input({i[0], channel, i[2] * block + phase / block, i[3] * block + phase % block});
  });
}

}  // namespace smalti::internal::inline ops
