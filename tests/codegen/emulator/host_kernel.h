#pragma once

// A GPU kernel's IR, compiled for this machine. Arithmetic and control flow run natively. Each
// inline-assembly call or GPU intrinsic becomes a call of execute(), and each access to global or
// shared memory first asks locate() where its bytes are.

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tests/codegen/emulator/ptx.h"

namespace smalti::internal::emulator {

class Call;
using Handler = void (*)(const Call&);

/// An inline-assembly call. `position` counts the instructions of the function.
struct AssemblySite {
  int position;
  Instruction instruction;
  Handler handler;
  int outputs;  ///< The registers that it writes, which come first
};

/// A load or store of the IR.
struct AccessSite {
  int position;
  bool shared;
  bool writes;
  int alignment;
  bool nonCoherent;  ///< It becomes ld.global.nc
};

// What compiled code calls, on behalf of the running thread.
void execute(const AssemblySite* site, uint64_t* registers);
void* locate(const AccessSite* site, uint64_t address, int64_t bytes);
uint64_t sharedWindow();

/// The model of an instruction. Throws if there is none.
Handler handlerOf(const Instruction& instruction);

struct Parameter {
  enum Kind { Pointer, Integer, TensorMap } kind;
  bool nonCoherent = false;  ///< Its attributes make every load from it an ld.global.nc
};

class HostKernel {
 public:
  explicit HostKernel(std::string ir);

  /// Runs one thread. `arguments` has a word for each parameter; a tensor map's is an address.
  void run(const uint64_t* arguments) const { entry_(arguments); }

  /// "line 12: `store i32 %a, ptr addrspace(3) %b`"
  std::string describe(int position) const;

  std::string name;
  std::vector<Parameter> parameters;
  // The launch bounds that the function declares.
  std::optional<int> requiredThreads;
  std::optional<int> mostThreads;
  std::optional<int> requiredCluster;
  std::optional<int> fewestResidentBlocks;
  std::optional<int> mostRegisters;

 private:
  friend class Retargeter;

  std::string ir_;
  std::deque<AssemblySite> assemblySites_;
  std::deque<AccessSite> accessSites_;
  std::shared_ptr<void> jit_;
  void (*entry_)(const uint64_t*) = nullptr;
};

}  // namespace smalti::internal::emulator
