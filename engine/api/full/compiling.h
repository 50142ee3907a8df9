#pragma once

// Between the public API and the compiler.

#include "engine/api/common/bridge.h"
#include "engine/compiler/saved/source.h"
#include "engine/compiler/service/model_compiler.h"
#include "engine/tools/tools.h"

#include "smalti/tools.h"

namespace smalti::detail {

/// `device` is deviceOf(options), or null.
engine::Source sourceOf(const std::filesystem::path& path, const Options& options,
                        std::shared_ptr<const engine::Device> device = nullptr);

Model compile(engine::Source source, const Options& options, bool mayCompileAhead = true);

/// Saves what `makeSource` gives, which is called once the options have been checked.
void writeEngine(const std::filesystem::path& engine, const Options& options,
                 const BuildOptions& build, const std::function<engine::Source()>& makeSource);

/// Compiles, for the source's absent device, what its limits and the options' samples call for.
void compileForEngine(engine::Source source, const Options& options);
/// Its part for a model that is not one graph. `target` is loaded from the source.
void prepareScript(const engine::LoadedModel& target, engine::Source source,
                   const Options& options);
/// compileForEngine for a generator, whose sizes the source has.
void compileGeneratorForEngine(engine::Source source, const Options& options);
/// As Source::generator has them.
std::map<std::string, std::string> textsOf(const GeneratorOptions& limits);

/// Puts in the source's settings the nodes that the options name, or that their samples overflow.
void widen(engine::Source& source, const Options& options);
/// Reports progress, and names the sample in any error.
void forEachSample(const Options& options, const std::string& activity,
                   const std::function<void(const std::vector<Tensor>&)>& visit);
/// What a model's graph takes in the interpreter: the host tensors, and any random generator.
std::vector<ops::Tensor> referenceInputs(const engine::Specialiser& specialiser,
                                         const std::vector<Tensor>& inputs);

PlanReport reportOf(const codegen::Target& target, const engine::Bucket& bucket,
                    const engine::Plan& plan);

}  // namespace smalti::detail
