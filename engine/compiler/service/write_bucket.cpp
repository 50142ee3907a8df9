#include "engine/compiler/service/write_bucket.h"

#include <algorithm>
#include <charconv>
#include <mutex>

#include "codegen/backends/compile.h"
#include "codegen/kernel/families.h"
#include "codegen/templates/generate.h"
#include "engine/compiler/service/outline_kernel.h"
#include "engine/support/digest.h"
#include "ops/expr/expr_queries.h"
#include "ops/support/error.h"
#include "ops/support/parallel.h"

namespace smalti::internal::engine {
namespace {

/// Gives each member of a family what was `written` for its pattern. Only the first is compiled, so
/// the others do without the program's statements.
void spread(CompiledKernel written, const codegen::Family& family, WrittenBucket& bucket) {
  codegen::Program whole = std::exchange(written.program, {});
  written.program = {.name = whole.name, .buffers = whole.buffers};
  for (const auto& [kernel, values] : family.members) {
    const codegen::Kernel& source = bucket.model->kernels[kernel];
    CompiledKernel& own = bucket.kernels[kernel] = written;
    own.kernel = static_cast<int>(kernel);
    own.origins = briefly(source.origins);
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

std::string choiceKeyOf(const codegen::Kernel& kernel, const codegen::Target& target,
                        const SymbolValues& limits, const CompiledKernel& favourite, size_t count) {
  return fmt::format("choice {} {} {} {} {}", keyOf(target), favourite.digest,
                     toString(favourite.signature.values), summaryOf(outlineOf(kernel), limits),
                     count);
}

std::optional<size_t> parseChoice(const std::optional<importers::FileBytes>& stored, size_t count) {
  size_t choice = count;
  if (stored) std::from_chars(stored->text().begin(), stored->text().end(), choice);
  return choice < count ? std::optional(choice) : std::nullopt;
}

CompiledKernel describeProgram(const FusedModel& model, int kernel, codegen::Program program,
                               const codegen::Target& target) {
  const codegen::Kernel& source = model.kernels[kernel];
  CompiledKernel compiled;
  compiled.model = &model;
  compiled.kernel = kernel;
  compiled.origins = briefly(source.origins);
  compiled.digest = digestOf({codegen::identityOf(program)});
  compiled.signature = codegen::signatureOf(program);
  compiled.geometry = codegen::geometryOf(program, target);
  compiled.linkage = linkageOf(program, target, compiled.geometry.localBytes);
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

WrittenBucket writeBucket(const FusedModel& model, const codegen::Target& target,
                          const SymbolValues& limits, const Settings& settings) {
  WrittenBucket bucket{&model, limits, std::vector<CompiledKernel>(model.kernels.size())};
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
    inContext(briefly(family.pattern.origins), [&] {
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
        const auto stored = settings.archive->find(Store::Kind::Choice, key);
        const size_t tuned = parseChoice(stored, candidates.size()).value_or(choice);
        if (tuned != choice) written = describeProgram(model, first, candidates[tuned](), target);
      }
      spread(std::move(written), family, bucket);
    });
  });
  return bucket;
}

void loadPrograms(Loader& loader, std::span<CompiledKernel* const> kernels,
                  Loader::Compilation compilation) {
  compilation.compile = [&](const KernelCode& code) {
    const codegen::Program& program = static_cast<const CompiledKernel&>(code).program;
    return loader.device->compile(program,
                                  [&] { return codegen::compile(program, loader.target); });
  };
  loader.loadFunctions(std::vector<KernelCode*>(kernels.begin(), kernels.end()), compilation);
}

}  // namespace smalti::internal::engine
