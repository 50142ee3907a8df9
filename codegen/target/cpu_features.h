#pragma once

// Code for a CPU uses the base instructions of its architecture, those in Target::features, and no
// others: Target::processor only tunes it. So the list alone says where the code can run.

#include "codegen/target/target.h"

namespace smalti::internal::codegen {

/// Those that this process may use, of the ones that kernels can gain from: "+avx,+avx2".
const std::string& hostFeatures();

bool hasFeature(const Target& target, std::string_view feature);

/// Whether `host` can run code for `target`.
bool hasInstructionsOf(const Target& host, const Target& target);

/// The best of namedTarget's CPUs whose code `host` can run, or a GPU's own name.
std::string portableNameOf(const Target& host);

/// For people: "sm_90a:132", or "x86-64-v4:8 with avx512vnni, gfni".
std::string summaryOf(const Target& target);

}  // namespace smalti::internal::codegen
