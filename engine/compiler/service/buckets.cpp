#include "engine/compiler/service/buckets.h"

#include <algorithm>
#include <charconv>
#include <mutex>

#include "codegen/backends/compile.h"
#include "codegen/kernel/families.h"
#include "codegen/templates/generate.h"
#include "engine/compiler/cache/archive.h"
#include "engine/compiler/service/kernel_cost.h"
#include "engine/support/digest.h"
#include "ops/expr/expr_queries.h"
#include "ops/support/error.h"
#include "ops/support/parallel.h"

namespace smalti::internal::engine {
namespace {

int64_t rungFor(int64_t size, const Bounds& bounds, int64_t doublesFrom) {
  int64_t rung = 1;
  while (rung < size) rung *= rung < doublesFrom ? 4 : 2;
  return std::min(rung, bounds.high);
}

std::string labelOf(const codegen::Program& program, const codegen::Kernel& kernel) {
  return fmt::format("{} for {}", program.name, originsOf(kernel));
}

/// Gives each member of a family what was `written` for its pattern. Only the first is compiled, so
/// the others do without the program's statements.
void spread(CompiledKernel written, const codegen::Family& family, Bucket& bucket) {
  codegen::Program whole = std::exchange(written.program, {});
  written.program = {.name = whole.name, .buffers = whole.buffers};
  for (const auto& [kernel, values] : family.members) {
    const codegen::Kernel& source = bucket.model->kernels[kernel];
    CompiledKernel& own = bucket.kernels[kernel] = written;
    own.kernel = static_cast<int>(kernel);
    own.label = labelOf(whole, source);
    for (size_t i = 0; i < own.arguments.size(); ++i) {
      ValueId& value = own.arguments[i].value;
      if (value >= 0) value = source.buffers().at(own.signature.buffers[i]).value;
    }
    for (Expr& value : own.signature.values) value = substitute(value, family.symbols, values);
    own.geometry.blocks = substitute(own.geometry.blocks, family.symbols, values);
  }
  bucket.kernels[written.kernel].program = std::move(whole);
}

}  // namespace

Exprs symbolsOf(const Graph& graph) {
  Exprs symbols;
  for (const Port& input : graph.inputs) {
    for (const Expr& size : graph[input.value].shape) {
      if (size.op() == Op::Symbol && std::ranges::count(symbols, size) == 0)
        symbols.push_back(size);
    }
  }
  return symbols;
}

SymbolValues bucketOf(const Exprs& symbols, const SymbolValues& values, int64_t doublesFrom) {
  SymbolValues limits;
  for (const Expr& symbol : symbols) {
    const int64_t size = values.at(symbol.name());
    const Bounds bounds = symbol.bounds();
    if (size < bounds.low || size > bounds.high) {
      invalidInput("dimension \"{}\" is {}, and the model was compiled for {} to {}", symbol.name(),
                   size, bounds.low, bounds.high);
    }
    limits[symbol.name()] = rungFor(size, bounds, doublesFrom);
  }
  return limits;
}

SymbolValues roomFor(const Exprs& symbols, const SymbolValues& values) {
  SymbolValues limits;
  for (const Expr& symbol : symbols) {
    int64_t room = 4096;
    while (room < values.at(symbol.name())) room *= 4;
    limits[symbol.name()] = std::min(room, symbol.bounds().high);
  }
  return limits;
}

std::vector<SymbolValues> allBuckets(const Exprs& symbols, int64_t doublesFrom) {
  std::vector<SymbolValues> buckets(1);
  for (const Expr& symbol : symbols) {
    const Bounds bounds = symbol.bounds();
    if (bounds.high >= Bounds::unbounded) return {};
    std::vector<SymbolValues> extended;
    for (int64_t size = bounds.low; size <= bounds.high;
         size = rungFor(size, bounds, doublesFrom) + 1) {
      for (const SymbolValues& bucket : buckets) {
        extended.emplace_back(bucket)[symbol.name()] = rungFor(size, bounds, doublesFrom);
      }
    }
    if (extended.size() > mostBuckets) return {};
    buckets = std::move(extended);
  }
  return buckets;
}

std::string keyOf(const codegen::Target& target) {
  return fmt::format("{} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {} {}", target.processor,
                     target.features, target.processors, target.vectorBytes, target.vectorRegisters,
                     target.level1Bytes, target.level2Bytes, target.warpThreads, target.sharedBytes,
                     target.largestCluster, static_cast<int>(target.mmaUnit),
                     static_cast<int>(target.tma), target.dependentLaunch, target.largestBlock,
                     target.shuffles, target.float16, target.float64, target.tensorFloat32);
}

std::string choiceKeyOf(const codegen::Kernel& kernel, const codegen::Target& target,
                        const SymbolValues& limits, const CompiledKernel& favourite, size_t count) {
  return fmt::format("choice {} {} {} {} {}", keyOf(target), favourite.digest,
                     toString(favourite.signature.values), summaryOf(kernel, limits), count);
}

std::optional<size_t> parseChoice(const std::optional<std::string>& stored, size_t count) {
  size_t choice = count;
  if (stored) std::from_chars(stored->data(), stored->data() + stored->size(), choice);
  return choice < count ? std::optional(choice) : std::nullopt;
}

CompiledKernel describeProgram(const FusedModel& model, int kernel, codegen::Program program,
                               const codegen::Target& target) {
  const codegen::Kernel& source = model.kernels[kernel];
  CompiledKernel compiled;
  compiled.model = &model;
  compiled.kernel = kernel;
  compiled.label = labelOf(program, source);
  compiled.digest = digestOf({codegen::identityOf(program)});
  compiled.signature = codegen::signatureOf(program);
  compiled.geometry = codegen::geometryOf(program, target);
  for (const int buffer : compiled.signature.buffers) {
    const codegen::ProgramBuffer& declared = program.buffers[buffer];
    if (const auto* packed = std::get_if<codegen::Packed>(&declared.kind)) {
      compiled.arguments.push_back({-1, countOf(packed->axes) * bytesOf(packed->type)});
    } else {
      const codegen::Buffer& bound = source.buffers().at(buffer);
      SMALTI_CHECK(!bound.onChip);
      compiled.arguments.push_back({bound.value, bound.elements * bytesOf(declared.type)});
    }
  }
  compiled.program = std::move(program);
  return compiled;
}

Bucket writeBucket(const FusedModel& model, const codegen::Target& target,
                   const SymbolValues& limits, const Settings& settings) {
  Bucket bucket{&model, limits, std::vector<CompiledKernel>(model.kernels.size())};
  std::vector<codegen::Family> families;
  if (settings.choose) {
    for (const codegen::Kernel& kernel : model.kernels)
      families.push_back({.pattern = kernel, .members = {{families.size()}}});
  } else {
    families = codegen::familiesOf(model.kernels, !target.isGpu());
  }
  std::mutex callbackMutex;
  parallelFor(families.size(), [&](size_t position) {
    const codegen::Family& family = families[position];
    inContext(originsOf(family.pattern), [&] {
      SymbolValues sizes = limits;
      for (const Expr& symbol : family.symbols) sizes[symbol.name()] = symbol.bounds().high;
      const codegen::Candidates candidates = codegen::candidates(family.pattern, target, sizes);
      size_t choice = 0;
      if (settings.choose) {
        const std::scoped_lock lock(callbackMutex);
        choice = settings.choose(model.kernels[position], candidates.size());
      }
      SMALTI_CHECK(choice < candidates.size());
      const auto first = static_cast<int>(family.members[0].kernel);
      CompiledKernel written = describeProgram(model, first, candidates[choice](), target);
      // The tuner must start from the favourites; without it, a saved engine's choices stand.
      if (settings.archive && !settings.tune && family.symbols.empty()) {
        const std::string key =
            choiceKeyOf(family.pattern, target, limits, written, candidates.size());
        const size_t tuned =
            parseChoice(settings.archive->findChoice(key), candidates.size()).value_or(choice);
        if (tuned != choice) written = describeProgram(model, first, candidates[tuned](), target);
      }
      spread(std::move(written), family, bucket);
    });
  });
  return bucket;
}

Exprs blocksOf(const Bucket& bucket) {
  return mapped(bucket.kernels,
                [](const CompiledKernel& kernel) { return kernel.geometry.blocks; });
}

}  // namespace smalti::internal::engine
