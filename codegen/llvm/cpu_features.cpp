#include "codegen/llvm/cpu_features.h"

// LLVM's C interface does not tell a processor's features.
#include <llvm/ADT/SmallVector.h>
#include <llvm/TargetParser/SubtargetFeature.h>
#include <llvm/TargetParser/X86TargetParser.h>

#include <algorithm>

namespace smalti::internal::codegen {
namespace {

using llvm::SubtargetFeatures;

/// As the back end decides them: by the processor, and then by the list.
llvm::StringMap<bool> featuresOf(const Target& target) {
  const bool x86 = target.architecture == Architecture::X86;
  llvm::StringMap<bool> features;
  const auto set = [&](llvm::StringRef name, bool enabled) {
    features[name] = enabled;
    if (x86) llvm::X86::updateImpliedFeatures(name, enabled, features);
  };
  llvm::SmallVector<llvm::StringRef> ofProcessor;
  if (x86) llvm::X86::getFeaturesForCPU(target.processor, ofProcessor);
  for (const llvm::StringRef name : ofProcessor) set(name, true);
  const SubtargetFeatures listed(target.features);
  for (const std::string& feature : listed.getFeatures())
    set(SubtargetFeatures::StripFlag(feature), SubtargetFeatures::isEnabled(feature));
  return features;
}

}  // namespace

bool hasInstructionsOf(const Target& host, const Target& target) {
  if (host.architecture != target.architecture) return false;
  const llvm::StringMap<bool> used = featuresOf(target);
  // A host lists each feature that a processor of its kind can lack, as present or as absent.
  const SubtargetFeatures listed(host.features);
  return std::ranges::none_of(listed.getFeatures(), [&](const std::string& feature) {
    return !SubtargetFeatures::isEnabled(feature) &&
           used.lookup(SubtargetFeatures::StripFlag(feature));
  });
}

}  // namespace smalti::internal::codegen
