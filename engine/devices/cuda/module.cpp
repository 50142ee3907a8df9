#include "engine/devices/cuda/launching.h"

#include "codegen/target/nvidia_gpu.h"

namespace smalti::internal::engine::cuda {
namespace {

/// The options of one compilation, and the logs that the driver writes through them.
class JitOptions {
 public:
  JitOptions() {
    add(CU_JIT_INFO_LOG_BUFFER, reinterpret_cast<uintptr_t>(information_.data()));
    add(CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES, logBytes);
    add(CU_JIT_ERROR_LOG_BUFFER, reinterpret_cast<uintptr_t>(errors_.data()));
    add(CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, logBytes);
    add(CU_JIT_LOG_VERBOSE, 1);
  }
  JitOptions(const JitOptions&) = delete;

  void add(CUjit_option key, uintptr_t value) {
    keys_.push_back(key);
    values_.push_back(reinterpret_cast<void*>(value));
  }
  unsigned count() const { return keys_.size(); }
  CUjit_option* keys() { return keys_.data(); }
  void** values() { return values_.data(); }

  const char* errors() const { return errors_.data(); }

  /// The assembler succeeds even when it has had to make the code slower, and says so here.
  std::string advice() const {
    const std::string_view log = information_.data();
    const size_t start = log.find("Potential Performance Loss");
    if (start == std::string_view::npos) return {};
    return std::string(log.substr(start, log.find('\n', start) - start));
  }

 private:
  static constexpr size_t logBytes = 16 << 10;
  std::vector<char> information_ = std::vector<char>(logBytes + 1);
  std::vector<char> errors_ = std::vector<char>(logBytes + 1);
  std::vector<CUjit_option> keys_;
  std::vector<void*> values_;
};

}  // namespace

CompiledCode assemble(std::string code, std::optional<int> soleModel) {
  // The linker is the driver's only source of cubins.
  if (!codegen::suitsNvidiaLinker(code)) return {std::move(code)};

  JitOptions options;
  if (soleModel) options.add(CU_JIT_TARGET, CU_COMPUTE_ACCELERATED_TARGET_BASE + *soleModel);
  CUlinkState state = nullptr;
  CUresult result =
      driver().cuLinkCreate(options.count(), options.keys(), options.values(), &state);
  const std::unique_ptr<CUlinkState_st, CUresult (*)(CUlinkState)> linker(
      result == CUDA_SUCCESS ? state : nullptr, driver().cuLinkDestroy);
  if (result == CUDA_SUCCESS) {
    result = driver().cuLinkAddData(state, CU_JIT_INPUT_PTX, code.data(), code.size() + 1, "kernel",
                                    0, nullptr, nullptr);
  }
  void* cubin = nullptr;  // The linker's
  size_t bytes = 0;
  if (result == CUDA_SUCCESS) result = driver().cuLinkComplete(state, &cubin, &bytes);
  if (result != CUDA_SUCCESS) {
    // If the code is at fault, loading will say so.
    return {std::move(code), fmt::format("the driver's linker gave {}, so loading compiles it. {}",
                                         toString(result), options.errors())};
  }
  // In relocatable code an exact or a 64-bit division is an external call, which stalls the tensor
  // cores. Loading compiles the code whole, and says if it is still slow.
  if (!options.advice().empty()) return {std::move(code)};
  return {std::string(static_cast<const char*>(cubin), bytes)};
}

std::shared_ptr<const Function> loadKernel(const Context& context, std::string_view code,
                                           const std::string& name, int64_t sharedBytes) {
  const std::string image(code);  // Code that is text must end in a zero
  JitOptions options;
  CUmodule module = nullptr;
  const CUresult result = driver().cuModuleLoadDataEx(&module, image.c_str(), options.count(),
                                                      options.keys(), options.values());
  if (result != CUDA_SUCCESS) {
    ops::internalError("cuModuleLoadDataEx: {}\n{}", toString(result), options.errors());
  }
  auto kernel = std::make_shared<LoadedKernel>();
  kernel->module = own(context, module, driver().cuModuleUnload);
  SMALTI_CUDA(cuModuleGetFunction, &kernel->function, module, name.c_str());
  if (sharedBytes > 0) {
    SMALTI_CUDA(cuFuncSetAttribute, kernel->function,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, static_cast<int>(sharedBytes));
  }
  kernel->advice = options.advice();
  return kernel;
}

}  // namespace smalti::internal::engine::cuda
