#include "codegen/templates/common/handover.h"

#include <algorithm>
#include <tuple>

namespace smalti::internal::codegen {
namespace {

/// A producer's axes as a matrix, and the consumer's reading of it.
struct Handover {
  Exprs kept, summed;
  Exprs theirKept, theirSummed;
  Expr load;
};

/// `result` stands for the sum in the consumer's outputs.
std::optional<TrailingSum> sumAfter(const Stage& producer, const Stage& consumer,
                                    const Handover& handover, const Exprs& columns,
                                    const Expr& weight, const Expr& bias, const Expr& result) {
  if (handover.load.op() != Op::Load || !isTrue(handover.load.mask()) ||
      countOf(handover.kept) != countOf(handover.theirKept) ||
      countOf(handover.summed) != countOf(handover.theirSummed)) {
    return std::nullopt;
  }
  const Expr column = axis(firstJoinedId, countOf(columns));
  const Expr total = variable(firstJoinedId, result.type());
  const Point place = Point()
                          .within(handover.theirKept, flat(handover.kept))
                          .within(handover.theirSummed, flat(handover.summed))
                          .within(columns, column)
                          .with(result, total);
  const auto source = std::ranges::find_if(producer.outputs, [&](const Output& output) {
    return output.buffer == handover.load.id() && output.offset == place(handover.load.operand(0));
  });
  if (source == producer.outputs.end()) return std::nullopt;

  TrailingSum sum{source->value, handover.summed, column, place(weight), place(bias), total};
  for (const Output& output : consumer.outputs) {
    if (!contains(output.value, result) || containsAny(output.offset, handover.theirSummed))
      return std::nullopt;
    sum.outputs.push_back({output.buffer, place(output.offset), place(output.value)});
  }
  sum.through = producer.buffers[source->buffer];
  if (feeds(producer, {sum.weight, sum.bias}, sum.outputs)) return std::nullopt;
  return sum;
}

}  // namespace

bool feeds(const Stage& producer, Stage consumer) {
  Exprs expressions;
  forEachExpression(consumer, [&](const Expr& expr) { expressions.push_back(expr); });
  return feeds(producer, expressions, {});
}

bool feeds(const Stage& producer, Exprs expressions, const std::vector<Output>& outputs) {
  for (const Output& it : outputs) expressions.insert(expressions.end(), {it.offset, it.value});
  return std::ranges::any_of(nodesOf(expressions, Op::Load),
                             [&](const Expr& read) { return producer.stores(read.id()); });
}

void forward(const Stage& producer, const Output& output, std::vector<Output>& readers) {
  const Buffer& buffer = producer.buffers[output.buffer];
  for (Output& reader : readers) {
    reader.value = substitute(reader.value, {load(output.buffer, buffer.type, {output.offset})},
                              {asStored(buffer.type, buffer.mayOverflow, output.value)});
  }
}

bool hasNarrowResults(const Stage& stage, const std::vector<Output>& outputs) {
  return std::ranges::all_of(outputs, [&](const Output& output) {
    const ElementType type = stage.buffers[output.buffer].type;
    return type != computeType(type) || (bytesOf(type) == 1 && bytesOf(stage.operandType) <= 2);
  });
}

Stage withoutOnChipOutputs(Stage stage) {
  std::erase_if(stage.outputs, [&](const Output& it) { return stage.buffers[it.buffer].onChip; });
  return stage;
}

std::optional<TrailingSum> matmulAfter(const Stage& producer, const Exprs& rows,
                                       const Exprs& columns, const Stage& consumer) {
  const auto& it = std::get<Contract>(consumer.anchor);
  return sumAfter(producer, consumer, {rows, columns, it.m, it.k, it.left}, it.n, it.right, it.bias,
                  consumer.result);
}

std::optional<TrailingSum> poolingAfter(const Stage& conv, const Stage& pooling) {
  const auto& [inner, steps] = std::get<Reductions>(pooling.anchor);
  const ElementType type = conv.result.type();
  if (steps.size() != 1 || steps[0].combiner != Combiner::Sum || steps[0].body.type() != type)
    return std::nullopt;
  const Conv& anchor = std::get<Conv>(conv.anchor);
  const Exprs loads = collect(steps[0].body, Op::Load);
  if (loads.size() != 1) return std::nullopt;
  const Expr element = variable(firstJoinedId + 1, loads[0].type());
  const Expr term = substitute(steps[0].body, loads, {element});
  if (has(term, Op::Axis)) return std::nullopt;
  const Handover handover{
      {anchor.batch, anchor.feature}, pixelAxesOf(anchor), pooling.axes, inner, loads[0]};
  auto sum = sumAfter(conv, pooling, handover, {}, cast(1, type), zeroOf(type), steps[0].result);
  if (sum) std::tie(sum->term, sum->stored) = std::pair(term, element);
  return sum;
}

bool handsOverMatrix(const Kernel& kernel, const Exprs& rows, const Exprs& columns,
                     const Expr& read) {
  const std::vector<Output>& outputs = kernel.stages[0].outputs;
  const Buffer& buffer = kernel.buffers()[outputs[0].buffer];
  const Exprs matrix = joined({rows, columns});
  if (outputs.size() != 1 || !buffer.onChip || !read.defined() || read.id() != outputs[0].buffer ||
      outputs[0].offset != flat(matrix)) {
    return false;
  }
  int reads = 0;
  for (Stage stage : std::span(kernel.stages).subspan(1)) {
    forEachExpression(stage, [&](const Expr& expr) {
      reads += std::ranges::count(collect(expr, Op::Load), read.id(), &Expr::id);
    });
  }
  return reads == 1;
}

Exprs pixelAxesOf(const Conv& conv) { return mapped(conv.windows, &Window::output); }

Expr imageLoadOf(const Conv& conv, const Expr& channels) {
  const Exprs image = joined({{conv.batch}, mapped(conv.windows, &Window::input), {conv.channel}});
  const bool plain = conv.channel.extent() == channels && isPlainLoad(conv.input) &&
                     conv.input.operand(0) == flat(image);
  return plain ? conv.input : Expr();
}

}  // namespace smalti::internal::codegen
