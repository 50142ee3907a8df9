#include "engine/devices/common/gpus.h"

#include <algorithm>
#include <cstdlib>

#include "engine/devices/cpu/host_device.h"
#include "engine/devices/opencl/context.h"
#include "ops/support/lists.h"

namespace smalti::internal::engine {
namespace opencl {
namespace {

constexpr std::string_view spirvMagic = "\x03\x02\x23\x07";
/// A driver for a CPU offers megabytes, which no template has a use for.
constexpr int64_t mostLocalBytes = 64 << 10;

bool hasWord(const std::string& words, std::string_view word) {
  return (" " + words + " ").find(fmt::format(" {} ", word)) != std::string::npos;
}

bool hasSubgroups(cl_device_id device) {
  const std::string bytes = bytesOf(device, CL_DEVICE_SUB_GROUP_SIZES_INTEL);
  std::vector<size_t> sizes(bytes.size() / sizeof(size_t));
  bytes.copy(reinterpret_cast<char*>(sizes.data()), std::span(sizes).size_bytes());
  const std::string extensions = textOf(device, CL_DEVICE_EXTENSIONS);
  // A driver that lists no sizes, such as PoCL, takes any.
  return hasWord(extensions, "cl_intel_subgroups") &&
         hasWord(extensions, "cl_intel_required_subgroup_size") &&
         (sizes.empty() || std::ranges::count(sizes, codegen::subgroupThreads) > 0);
}

codegen::Target targetOf(cl_device_id device) {
  codegen::Target target =
      codegen::spirvTarget(std::max(numberOf<cl_int>(device, CL_DEVICE_MAX_COMPUTE_UNITS), 1));
  target.sharedBytes =
      std::min(numberOf<int64_t>(device, CL_DEVICE_LOCAL_MEM_SIZE), mostLocalBytes);
  target.shuffles = hasSubgroups(device);
  target.float16 = hasWord(textOf(device, CL_DEVICE_EXTENSIONS), "cl_khr_fp16");
  target.float64 = numberOf<cl_device_fp_config>(device, CL_DEVICE_DOUBLE_FP_CONFIG) != 0;
  return target;
}

std::string obstacleOf(cl_device_id device) {
  const std::string versions = textOf(device, CL_DEVICE_IL_VERSION);
  const codegen::Target least = codegen::spirvTarget(1);
  if (versions.find("SPIR-V") == std::string::npos) return "its driver takes no SPIR-V";
  if (!hasWord(versions, "SPIR-V_1.2"))
    return fmt::format("its driver takes {}, and not SPIR-V 1.2", versions);
  if (numberOf<cl_uint>(device, CL_DEVICE_ADDRESS_BITS) != 64) return "its addresses have 32 bits";
  if (numberOf<size_t>(device, CL_DEVICE_MAX_WORK_GROUP_SIZE) < least.largestBlock)
    return fmt::format("its work-groups cannot have {} work-items", least.largestBlock);
  if (numberOf<int64_t>(device, CL_DEVICE_LOCAL_MEM_SIZE) < least.sharedBytes)
    return fmt::format("it has under {} KiB of local memory", least.sharedBytes >> 10);
  return {};
}

/// The models on a device share a context, so that each can take the others' tensors.
std::shared_ptr<Context> contextOf(cl_device_id device) {
  static std::mutex mutex;
  static std::map<cl_device_id, std::weak_ptr<Context>> contexts;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Context> context = contexts[device].lock();
  if (!context) contexts[device] = context = std::make_shared<Context>(device);
  return context;
}

class OpenClDevice : public Device {
 public:
  OpenClDevice(int ordinal, const std::optional<codegen::Target>& target)
      : ordinal_(ordinal),
        device_(loader().devices[ordinal]),
        target_(target ? *target : targetOf(device_)),
        sharesMemory_(numberOf<cl_bool>(device_, CL_DEVICE_HOST_UNIFIED_MEMORY) != CL_FALSE),
        context_(contextOf(device_)),
        copies_(context_->createQueue()) {}

  std::string name() const override { return fmt::format("opencl:{}", ordinal_); }
  const codegen::Target& target() const override { return target_; }

  std::string codeFormat() const override {
    return fmt::format("opencl {} {} {}", textOf(device_, CL_DEVICE_NAME),
                       textOf(device_, CL_DEVICE_VERSION), textOf(device_, CL_DRIVER_VERSION));
  }

  /// The driver's own binary, or SPIR-V if it gives none.
  CompiledCode compile(const codegen::Program& program, const Lowering& lower) const override {
    checkLimits(linkageOf(program, target_));
    std::string spirv = lower();
    const Owned<cl_program> built = build(spirv);
    size_t size = 0;
    SMALTI_OPENCL(clGetProgramInfo, built.get(), CL_PROGRAM_BINARY_SIZES, sizeof size, &size,
                  nullptr);
    if (size == 0) return {std::move(spirv)};
    std::string binary(size, '\0');
    char* bytes = binary.data();
    SMALTI_OPENCL(clGetProgramInfo, built.get(), CL_PROGRAM_BINARIES, sizeof bytes,
                  static_cast<void*>(&bytes), nullptr);
    return {std::move(binary)};
  }

  std::shared_ptr<const Function> load(std::string_view code,
                                       const Linkage& linkage) const override {
    checkLimits(linkage);
    auto kernel = std::make_shared<LoadedKernel>();
    kernel->program = build(code);
    kernel->name = linkage.name;
    kernel->written = ops::mapped(linkage.buffers, &Linkage::Buffer::isStored);
    if (linkage.faults) kernel->written.push_back(true);
    return kernel;
  }

  bool usesHostMemory() const override { return false; }
  bool reachesHostMemory() const override { return sharesMemory_; }
  int64_t largestAllocation() const override {
    return numberOf<int64_t>(device_, CL_DEVICE_MAX_MEM_ALLOC_SIZE);
  }

  /// OpenCL pins host memory for itself, when it is used.
  Memory allocate(int64_t bytes, MemoryKind kind) const override {
    if (kind == MemoryKind::Pinned) return allocateHost(bytes);
    if (bytes > largestAllocation()) {
      ops::unsupported("the model needs {} bytes in one piece, and {} allows {}", bytes, name(),
                       largestAllocation());
    }
    return context_->allocate(bytes);
  }

  void copy(std::byte* to, const std::byte* from, int64_t bytes) const override {
    context_->copy(copies_.get(), to, from, bytes);
    SMALTI_OPENCL(clFinish, copies_.get());
  }

  void checkProcess() const override { loader(); }

  std::unique_ptr<Queue> createQueue() const override { return opencl::createQueue(*context_); }

 private:
  void checkLimits(const Linkage& linkage) const {
    if (!targetOf(device_).float64 && linkage.usesFloat64)
      ops::unsupported("it computes in float64, which {} lacks", name());
    const size_t words = 2 * (linkage.buffers.size() + linkage.faults) + linkage.symbols;
    const auto most = numberOf<size_t>(device_, CL_DEVICE_MAX_PARAMETER_SIZE);
    if ((words + 1) * sizeof(uint64_t) > most) {
      ops::unsupported("its {} operands need more than the {} bytes of arguments that {} allows",
                       linkage.buffers.size(), most, name());
    }
  }

  Owned<cl_program> build(std::string_view code) const {
    const size_t size = code.size();
    const std::vector<unsigned char> aligned(code.begin(), code.end());
    const unsigned char* bytes = aligned.data();
    const Owned<cl_program> program =
        code.starts_with(spirvMagic)
            ? create("clCreateProgramWithIL", loader().clCreateProgramWithIL,
                     loader().clReleaseProgram, context_->handle(), bytes, size)
            : create("clCreateProgramWithBinary", loader().clCreateProgramWithBinary,
                     loader().clReleaseProgram, context_->handle(), 1, &device_, &size, &bytes,
                     nullptr);
    const bool exact = (numberOf<cl_device_fp_config>(device_, CL_DEVICE_SINGLE_FP_CONFIG) &
                        CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT) != 0;
    const cl_int status = loader().clBuildProgram(
        program.get(), 1, &device_, exact ? "-cl-fp32-correctly-rounded-divide-sqrt" : "", nullptr,
        nullptr);
    if (status != CL_SUCCESS) check(status, "clBuildProgram said \"" + logOf(program.get()) + "\"");
    return program;
  }

  std::string logOf(cl_program program) const {
    size_t size = 0;
    loader().clGetProgramBuildInfo(program, device_, CL_PROGRAM_BUILD_LOG, 0, nullptr, &size);
    std::vector<char> log(size + 1);
    loader().clGetProgramBuildInfo(program, device_, CL_PROGRAM_BUILD_LOG, size, log.data(),
                                   nullptr);
    return log.data();
  }

  int ordinal_;
  cl_device_id device_;
  codegen::Target target_;
  bool sharesMemory_;
  std::shared_ptr<Context> context_;
  Owned<cl_command_queue> copies_;
};

}  // namespace
}  // namespace opencl

std::vector<FoundGpu> listOpenClDevices() {
  using namespace opencl;
  std::vector<FoundGpu> found;
  for (cl_device_id device : loader().devices) {
    found.push_back(
        {fmt::format("{}, {} compute units, {} GiB, driver {}", textOf(device, CL_DEVICE_NAME),
                     numberOf<cl_uint>(device, CL_DEVICE_MAX_COMPUTE_UNITS),
                     numberOf<cl_ulong>(device, CL_DEVICE_GLOBAL_MEM_SIZE) >> 30,
                     textOf(device, CL_DRIVER_VERSION)),
         obstacleOf(device), isCpu(device)});
  }
  return found;
}

std::shared_ptr<const Device> openOpenCl(int ordinal,
                                         const std::optional<codegen::Target>& target) {
  const opencl::Loader& loader = opencl::loader();
  if (!loader.problem.empty()) ops::unsupported("cannot use an OpenCL device: {}", loader.problem);
  checkOrdinal("opencl", ordinal, std::ssize(loader.devices));
  if (const std::string obstacle = opencl::obstacleOf(loader.devices[ordinal]); !obstacle.empty())
    ops::unsupported("cannot use opencl:{}: {}", ordinal, obstacle);
  // PoCL 7.1 gets attention wrong if it may compute values again after a barrier, and has no other
  // switch for that.
  if (opencl::textOf(loader.devices[ordinal], CL_DEVICE_VERSION).find("PoCL") != std::string::npos)
    setenv("POCL_PREGION_VALUE_REMAT", "0", 0);
  return std::make_shared<opencl::OpenClDevice>(ordinal, target);
}

}  // namespace smalti::internal::engine
