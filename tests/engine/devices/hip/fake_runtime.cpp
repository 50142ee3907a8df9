#include "fake_runtime.h"

#include <elf.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <span>
#include <utility>

smalti::internal::tests::FakeRuntime& smalti::internal::tests::fakeRuntime() {
  static FakeRuntime runtime;
  return runtime;
}

int smalti::internal::tests::fakeMajorVersion() { return HIP_MAJOR; }

namespace {

using namespace smalti::internal::tests;

enum Status {
  Success = 0,
  InvalidValue = 1,
  InvalidDevice = 101,
  InvalidImage = 200,
  InvalidHandle = 400,
  NotFound = 500,
  LaunchFailure = 719
};

constexpr struct {
  const char* architecture;
  unsigned machine;  ///< EF_AMDGPU_MACH
} devices[] = {{"gfx942:sramecc+:xnack-", 0x4c}, {"gfx1100", 0x41}, {"gfx803", 0x2a}};

FakeRuntime& state = fakeRuntime();
std::recursive_mutex mutex;
thread_local int currentDevice = 0;
thread_local int captureMode = 0;

/// For a call that a capture in hipStreamCaptureModeGlobal forbids to a thread in that mode.
void noteUnsafeCall() {
  if (captureMode == 0) ++state.threatsToCaptures;
}

/// A copy or a kernel that has been asked for.
struct Work {
  std::function<void()> run;
  int kernel = -1;
};
std::vector<Work> works;

/// A stream or an event: the work that what comes next follows.
struct Frontier {
  int device = currentDevice;
  bool timed = false;
  std::set<int> works;
};

struct Module {
  int device = currentDevice;
  const char* image;
  std::string name;
  uint32_t argumentBytes = 0;
};

struct Allocation {
  size_t bytes;
  bool pinned;
};
std::map<const char*, Allocation, std::greater<>> allocations;
std::set<const void*> handles;

template <class Object>
int create(Object** handle, Object value) {
  const std::scoped_lock lock(mutex);
  handles.insert(*handle = new Object(std::move(value)));
  ++state.liveHandles;
  return Success;
}

template <class Object>
int destroy(Object* handle) {
  const std::scoped_lock lock(mutex);
  if (handles.erase(handle) == 0) return InvalidHandle;
  delete handle;
  --state.liveHandles;
  return Success;
}

/// Null for a stream that is not the current device's.
Frontier* streamOf(Frontier* stream) {
  thread_local std::map<std::pair<Frontier*, int>, Frontier> implicit;
  if (stream == nullptr || stream == reinterpret_cast<Frontier*>(2))
    return &implicit[{stream, currentDevice}];
  return handles.contains(stream) && stream->device == currentDevice ? stream : nullptr;
}

void enqueue(Frontier& stream, Work work) {
  stream.works.insert(static_cast<int>(works.size()));
  works.push_back(std::move(work));
}

int complete(const Frontier* frontier) {
  noteUnsafeCall();
  if (frontier == nullptr) return InvalidHandle;
  bool ranKernels = false;
  for (const int position : frontier->works) {
    Work work = std::exchange(works[position], {{}, works[position].kernel});
    if (!work.run) continue;
    work.run();
    ranKernels |= work.kernel >= 0;
  }
  return ranKernels && state.kernelsFail ? LaunchFailure : Success;
}

int allocate(void** memory, size_t bytes, bool pinned) {
  const std::scoped_lock lock(mutex);
  noteUnsafeCall();
  if (posix_memalign(memory, 256, bytes) != 0) return InvalidValue;
  std::memset(*memory, 0xAB, bytes);
  allocations[static_cast<char*>(*memory)] = {bytes, pinned};
  ++state.liveHandles;
  return Success;
}

int release(void* memory, bool pinned) {
  const std::scoped_lock lock(mutex);
  noteUnsafeCall();
  const auto found = allocations.find(static_cast<char*>(memory));
  if (found == allocations.end() || found->second.pinned != pinned) return InvalidValue;
  allocations.erase(found);
  std::free(memory);
  --state.liveHandles;
  return Success;
}

bool overruns(const void* memory, size_t bytes) {
  const auto* start = static_cast<const char*>(memory);
  const auto below = allocations.lower_bound(start);
  if (below == allocations.end()) return false;
  const char* end = below->first + below->second.bytes;
  return start < end && start + bytes > end;
}

template <class Value>
void put(void* structure, size_t offset, Value value) {
  std::memcpy(static_cast<char*>(structure) + offset, &value, sizeof value);
}

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage)
extern "C" {

const char* hipGetErrorName(int status) {
  return status == LaunchFailure ? "hipErrorLaunchFailure" : "hipErrorInvalidValue";
}
int hipInit(unsigned flags) { return flags == 0 ? Success : InvalidValue; }
int hipRuntimeGetVersion(int* version) {
  return *version = HIP_MAJOR * 10'000'000 + 242'134, Success;
}
int hipGetDeviceCount(int* count) { return *count = std::size(devices), Success; }
int hipGetDevice(int* device) { return *device = currentDevice, Success; }
int hipSetDevice(int device) {
  if (device < 0 || device >= std::ssize(devices)) return InvalidDevice;
  return currentDevice = device, Success;
}

int hipThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, captureMode), Success; }

int hipGetDevicePropertiesR0600(char* properties, int device) {
  if (device < 0 || device >= std::ssize(devices)) return InvalidDevice;
  std::memset(properties, 0x55, 1472);
  std::strcpy(properties, "Stand-in");
  put(properties, 288, size_t{192} << 30);
  put(properties, 296, size_t{64} << 10);
  put(properties, 388, 304);
  put(properties, 396, int{state.integrated});
  put(properties, 672, int{state.readsPageable});
  std::strcpy(properties + 1160, devices[device].architecture);
  return Success;
}

int hipMalloc(void** memory, size_t bytes) { return allocate(memory, bytes, false); }
int hipFree(void* memory) { return release(memory, false); }
int hipHostFree(void* memory) { return release(memory, true); }
int hipHostMalloc(void** memory, size_t bytes, unsigned flags) {
  constexpr unsigned mappedAndCoherent = 0x40000002;
  return (flags & ~1U) == mappedAndCoherent ? allocate(memory, bytes, true) : InvalidValue;
}
int hipMemGetInfo(size_t* free, size_t* total) {
  return *free = *total = size_t{192} << 30, Success;
}

int hipMemcpyAsync(void* to, const void* from, size_t bytes, int kind, Frontier* stream) {
  const std::scoped_lock lock(mutex);
  if (kind != 4 || !streamOf(stream) || overruns(to, bytes) || overruns(from, bytes))
    return InvalidValue;
  enqueue(*streamOf(stream), {[=] { std::memcpy(to, from, bytes); }});
  return Success;
}

int hipModuleLoadData(Module** module, const char* image) {
  constexpr int codeObject5 = 3;
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(image);
  if (std::memcmp(image, ELFMAG, SELFMAG) != 0 || header.e_type != ET_DYN ||
      header.e_machine != EM_AMDGPU || header.e_ident[EI_ABIVERSION] != codeObject5 ||
      (header.e_flags & 0xFF) != devices[currentDevice].machine) {
    return InvalidImage;
  }
  return create(module, {.image = image});
}
int hipModuleUnload(Module* module) { return destroy(module); }

/// A module stands for its one function, whose descriptor is the symbol NAME.kd.
int hipModuleGetFunction(Module** function, Module* module, const char* name) {
  const auto& header = *reinterpret_cast<const Elf64_Ehdr*>(module->image);
  const auto* sections = reinterpret_cast<const Elf64_Shdr*>(module->image + header.e_shoff);
  for (const Elf64_Shdr& table : std::span(sections, header.e_shnum)) {
    if (table.sh_type != SHT_DYNSYM) continue;
    const auto* symbols = reinterpret_cast<const Elf64_Sym*>(module->image + table.sh_offset);
    for (const Elf64_Sym& symbol : std::span(symbols, table.sh_size / sizeof(Elf64_Sym))) {
      if (module->image + sections[table.sh_link].sh_offset + symbol.st_name !=
          name + std::string(".kd"))
        continue;
      const Elf64_Shdr& home = sections[symbol.st_shndx];
      std::memcpy(&module->argumentBytes,
                  module->image + home.sh_offset + (symbol.st_value - home.sh_addr) + 8, 4);
      module->name = name;
      return *function = module, Success;
    }
  }
  return NotFound;
}

int hipModuleLaunchKernel(Module* function, unsigned blocks, unsigned gridY, unsigned gridZ,
                          unsigned threads, unsigned blockY, unsigned blockZ, unsigned sharedBytes,
                          Frontier* stream, uint64_t** arguments, void** extra) {
  const std::scoped_lock lock(mutex);
  if (!handles.contains(function) || function->device != currentDevice || !streamOf(stream))
    return InvalidHandle;
  if (blocks == 0 || threads == 0 || threads > 1024 || uint64_t{blocks} * threads >> 32 != 0 ||
      gridY * gridZ * blockY * blockZ != 1 || sharedBytes > 64 << 10 || extra != nullptr ||
      std::memcmp(function->image, ELFMAG, SELFMAG) != 0) {
    return InvalidValue;
  }
  const int position = static_cast<int>(state.kernels.size());
  LaunchedKernel& kernel = state.kernels.emplace_back(LaunchedKernel{function->name, stream});
  for (uint32_t word = 0; word < function->argumentBytes / 8; ++word)
    kernel.words.push_back(*arguments[word]);
  for (const int earlier : streamOf(stream)->works) {
    if (works[earlier].kernel >= 0) kernel.follows.insert(works[earlier].kernel);
  }
  const auto run = [position] {
    state.finished.insert(position);
    if (state.body) state.body(state.kernels[position]);
  };
  enqueue(*streamOf(stream), {run, position});
  return Success;
}

int hipStreamCreateWithFlags(Frontier** stream, unsigned flags) {
  return flags == 1 ? create(stream, {}) : InvalidValue;  // A blocking one would stall its user's
}
int hipStreamDestroy(Frontier* stream) { return destroy(stream); }
int hipStreamQuery(Frontier* stream) {
  const std::scoped_lock lock(mutex);
  if (!streamOf(stream)) return InvalidHandle;
  return state.kernelsFail && !state.finished.empty() ? LaunchFailure : Success;
}
int hipStreamSynchronize(Frontier* stream) {
  const std::scoped_lock lock(mutex);
  return complete(streamOf(stream));
}
int hipDeviceSynchronize() {
  const std::scoped_lock lock(mutex);
  Frontier all;
  for (int position = 0; position < std::ssize(works); ++position) all.works.insert(position);
  return complete(&all);
}
int hipStreamWaitEvent(Frontier* stream, Frontier* event, unsigned flags) {
  const std::scoped_lock lock(mutex);
  if (!streamOf(stream) || !handles.contains(event) || flags != 0) return InvalidValue;
  streamOf(stream)->works.insert(event->works.begin(), event->works.end());
  return Success;
}

int hipEventCreateWithFlags(Frontier** event, unsigned flags) {
  return (flags & ~2U) == 0 ? create(event, {.timed = flags == 0}) : InvalidValue;
}
int hipEventDestroy(Frontier* event) { return destroy(event); }
int hipEventRecord(Frontier* event, Frontier* stream) {
  const std::scoped_lock lock(mutex);
  if (!streamOf(stream) || !handles.contains(event) || event->device != currentDevice)
    return InvalidHandle;
  return event->works = streamOf(stream)->works, Success;
}
int hipEventSynchronize(Frontier* event) {
  const std::scoped_lock lock(mutex);
  return complete(handles.contains(event) ? event : nullptr);
}
/// Each piece of work takes a millisecond.
int hipEventElapsedTime(float* milliseconds, Frontier* start, Frontier* end) {
  *milliseconds = static_cast<float>(end->works.size() - start->works.size());
  return start->timed && end->timed ? Success : InvalidHandle;
}
}
// NOLINTEND(misc-use-internal-linkage)
