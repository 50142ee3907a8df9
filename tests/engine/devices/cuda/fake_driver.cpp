#include "fake_driver.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <span>
#include <string_view>
#include <utility>

smalti::internal::tests::FakeDriver& smalti::internal::tests::fakeDriver() {
  static FakeDriver driver;
  return driver;
}

// NOLINTBEGIN(readability-identifier-naming): cuda.h names these
struct CUstream_st {
  bool hasKernels = false;
};
struct CUevent_st {};
struct CUgraph_st {};
struct CUgraphExec_st {};
struct CUlinkState_st {
  std::string ptx;
};
struct CUfunc_st {
  int parameters = 0;
  unsigned sharedLimit = 48 << 10;
};
struct CUmod_st {
  std::string ptx;
  CUfunc_st function;
};
// NOLINTEND(readability-identifier-naming)

namespace {

using namespace smalti::internal::tests;

FakeDriver& state = fakeDriver();
std::mutex mutex;
pid_t starter = 0;
std::map<void*, size_t> allocations;
thread_local int contextDepth = 0;
thread_local CUstreamCaptureMode captureMode = CU_STREAM_CAPTURE_MODE_GLOBAL;

CUresult require(bool condition) {
  if (contextDepth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  if (state.contextIsDead) return CUDA_ERROR_ILLEGAL_ADDRESS;
  return condition ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult count(int& counter, int change) {
  const std::scoped_lock lock(mutex);
  counter += change;
  return require(true);
}

/// For a call that a capture in the global mode forbids to a thread in that mode.
void noteUnsafeCall() {
  count(state.threatsToCaptures, captureMode == CU_STREAM_CAPTURE_MODE_GLOBAL ? 1 : 0);
}

template <class Object>
CUresult create(Object** handle) {
  *handle = new Object;
  return count(state.liveHandles, 1);
}

template <class Object>
CUresult destroy(Object* handle) {
  noteUnsafeCall();
  delete handle;
  return count(state.liveHandles, -1);
}

template <class Value, class Given>
CUresult give(Value* destination, Given value) {
  *destination = value;
  return CUDA_SUCCESS;
}

std::vector<uint64_t> wordsOf(CUfunction function, void** arguments) {
  std::vector<uint64_t> words;
  for (int i = 0; i < function->parameters; ++i)
    words.push_back(*static_cast<uint64_t*>(arguments[i]));
  return words;
}

CUresult requireFit(CUfunction function, unsigned blocks, unsigned threads, unsigned sharedBytes) {
  return require(blocks > 0 && threads <= 1024 && sharedBytes <= function->sharedLimit);
}

int positionOf(CUgraphNode node) { return static_cast<int>(reinterpret_cast<size_t>(node) - 1); }

CUresult encode(CUtensorMap* map, CUtensorMapDataType type, void* address, int64_t innerBox) {
  const EncodedMap& asked = state.lastMap;
  const int size = type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : 4;
  map->opaque[0] = reinterpret_cast<uint64_t>(address);
  map->opaque[1] = ~uint64_t{0};
  return require(
      reinterpret_cast<uintptr_t>(map) % 64 == 0 && map->opaque[0] % 16 == 0 &&
      innerBox * size % 16 == 0 && innerBox * size <= 16 << asked.swizzle &&
      std::ranges::all_of(asked.extents, [](int64_t extent) { return extent > 0; }) &&
      std::ranges::all_of(asked.strides, [](int64_t stride) { return stride % 16 == 0; }));
}

}  // namespace

bool smalti::internal::tests::fakeDriverHasStarted() { return starter != 0; }

CUresult cuInit(unsigned) {
  if (starter == 0 && state.startResult == CUDA_SUCCESS) starter = getpid();
  return starter == 0 || starter == getpid() ? state.startResult : CUDA_ERROR_NOT_INITIALIZED;
}
CUresult cuDriverGetVersion(int* version) { return give(version, 13000); }
CUresult cuGetErrorName(CUresult, const char**) { return CUDA_ERROR_INVALID_VALUE; }
CUresult cuGetErrorString(CUresult, const char**) { return CUDA_ERROR_INVALID_VALUE; }
CUresult cuDeviceGetCount(int* devices) {
  return starter == getpid() ? give(devices, state.cards.size()) : CUDA_ERROR_NOT_INITIALIZED;
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return give(device, ordinal); }
CUresult cuDeviceGetName(char* name, int, CUdevice) { return give(name, 'X'); }
CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return give(bytes, size_t{80} << 30); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  const int capability = state.cards.at(device).capability;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(value, capability / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return give(value, capability % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(value, 132);
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: return give(value, state.integrated);
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS: return give(value, state.readsPageable);
    default: return give(value, 0);
  }
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  if (state.memoryIsFull) return CUDA_ERROR_OUT_OF_MEMORY;
  ++state.liveHandles;
  return give(context, reinterpret_cast<CUcontext>(&state));
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) {
  return give(&state.liveHandles, state.liveHandles - 1);
}
CUresult cuCtxPushCurrent(CUcontext) { return give(&contextDepth, contextDepth + 1); }
CUresult cuCtxPopCurrent(CUcontext*) { return give(&contextDepth, contextDepth - 1); }
CUresult cuCtxSynchronize() { return count(state.deviceWaits, 1); }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return give(mode, std::exchange(captureMode, *mode));
}

/// A forked child does not have it.
CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned) {
  noteUnsafeCall();
  *memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (madvise(*memory, bytes, MADV_DONTFORK) != 0 || bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  const CUresult result = count(state.liveHandles, 1);
  const std::scoped_lock lock(mutex);
  allocations[*memory] = bytes;
  return result;
}
CUresult cuMemFreeHost(void* memory) {
  noteUnsafeCall();
  const CUresult result = count(state.liveHandles, -1);
  const std::scoped_lock lock(mutex);
  munmap(memory, allocations.extract(memory).mapped());
  return result;
}
CUresult cuMemAlloc(CUdeviceptr* memory, size_t bytes) {
  if (state.memoryIsFull) return CUDA_ERROR_OUT_OF_MEMORY;
  return cuMemHostAlloc(reinterpret_cast<void**>(memory), bytes, 0);
}
CUresult cuMemFree(CUdeviceptr memory) { return cuMemFreeHost(reinterpret_cast<void*>(memory)); }
CUresult cuMemGetInfo(size_t* free, size_t* total) { return give(free, *total = 1); }
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
  std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes);
  return require(true);
}

CUresult cuLinkCreate(unsigned count, CUjit_option* keys, void** values, CUlinkState* linker) {
  for (unsigned i = 0; i < count; ++i) {
    if (keys[i] == CU_JIT_INFO_LOG_BUFFER)
      state.linkersLog.copy(static_cast<char*>(values[i]), state.linkersLog.size());
  }
  return create(linker);
}
CUresult cuLinkDestroy(CUlinkState linker) { return destroy(linker); }
CUresult cuLinkAddData(CUlinkState linker, CUjitInputType, void* data, size_t bytes, const char*,
                       unsigned, CUjit_option*, void**) {
  linker->ptx.assign(static_cast<char*>(data), bytes);
  return require(linker->ptx.ends_with('\0'));
}
CUresult cuLinkComplete(CUlinkState linker, void** cubin, size_t* bytes) {
  *cubin = linker->ptx.data();
  *bytes = linker->ptx.size();
  return count(state.linked, 1);
}
CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  const CUresult result = create(module);
  (*module)->ptx = static_cast<const char*>(image);
  return result;
}
CUresult cuModuleUnload(CUmodule module) { return destroy(module); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const std::string_view ptx = module->ptx;
  const size_t entry = ptx.find(".entry " + std::string(name) + "(");
  if (entry == std::string_view::npos) return CUDA_ERROR_NOT_FOUND;
  const std::string_view list = ptx.substr(entry, ptx.find(')', entry) - entry);
  module->function.parameters = 1 + std::ranges::count(list, ',');
  return give(function, &module->function);
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  function->sharedLimit = value;
  return require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES &&
                 value <= 227 << 10);
}

CUresult cuStreamCreate(CUstream* stream, unsigned) { return create(stream); }
CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }
CUresult cuStreamQuery(CUstream stream) { return cuStreamSynchronize(stream); }
CUresult cuStreamSynchronize(CUstream stream) {
  noteUnsafeCall();
  const bool fails = state.kernelsFail && stream != CU_STREAM_PER_THREAD && stream->hasKernels;
  return fails ? CUDA_ERROR_ILLEGAL_ADDRESS : require(true);
}
CUresult cuEventCreate(CUevent* event, unsigned) { return create(event); }
CUresult cuEventDestroy(CUevent event) { return destroy(event); }
CUresult cuEventSynchronize(CUevent) {
  noteUnsafeCall();
  return require(true);
}
CUresult cuEventElapsedTime(float* milliseconds, CUevent, CUevent) {
  return give(milliseconds, 0.1F);
}
CUresult cuEventRecord(CUevent, CUstream) { return require(true); }
CUresult cuStreamWaitEvent(CUstream, CUevent, unsigned) { return require(true); }

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** arguments,
                          void**) {
  KernelNode& kernel = state.launched.emplace_back();
  kernel.blocks = config->gridDimX;
  kernel.words = wordsOf(function, arguments);
  for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
    if (attribute.id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) return CUDA_ERROR_INVALID_VALUE;
    kernel.cluster = attribute.value.clusterDim.x;
  }
  config->hStream->hasKernels = true;
  if (kernel.blocks % kernel.cluster != 0) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  return requireFit(function, config->gridDimX, config->blockDimX, config->sharedMemBytes);
}

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
  state.graph.clear();
  ++state.graphs;
  return flags == 0 ? create(graph) : CUDA_ERROR_INVALID_VALUE;
}
CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph, const CUgraphNode* earlier, size_t edges,
                              const CUDA_KERNEL_NODE_PARAMS* parameters) {
  KernelNode& kernel = state.graph.emplace_back();
  for (CUgraphNode one : std::span(earlier, edges)) kernel.follows.insert(positionOf(one));
  *node = reinterpret_cast<CUgraphNode>(state.graph.size());
  return cuGraphExecKernelNodeSetParams(nullptr, *node, parameters);
}
CUresult cuGraphKernelNodeSetAttribute(CUgraphNode node, CUkernelNodeAttrID attribute,
                                       const CUkernelNodeAttrValue* value) {
  KernelNode& kernel = state.graph.at(positionOf(node));
  kernel.cluster = value->clusterDim.x;
  return require(attribute == CU_KERNEL_NODE_ATTRIBUTE_CLUSTER_DIMENSION &&
                 kernel.blocks % kernel.cluster == 0 && value->clusterDim.y == 1 &&
                 value->clusterDim.z == 1);
}
CUresult cuGraphAddDependencies(CUgraph, const CUgraphNode* from, const CUgraphNode* to,
                                const CUgraphEdgeData* edges, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    KernelNode& kernel = state.graph.at(positionOf(to[i]));
    const CUgraphEdgeData edge = edges != nullptr ? edges[i] : CUgraphEdgeData{};
    const bool programmatic = edge.type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    const int port =
        programmatic ? CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC : CU_GRAPH_KERNEL_NODE_PORT_DEFAULT;
    if (!kernel.follows.insert(positionOf(from[i])).second || edge.from_port != port ||
        edge.to_port != 0 || std::ranges::count(edge.reserved, 0) != std::ssize(edge.reserved)) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    if (programmatic) kernel.overlaps.insert(positionOf(from[i]));
  }
  return require(true);
}
CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph, unsigned long long) {
  return create(executable);
}
CUresult cuGraphDestroy(CUgraph graph) { return destroy(graph); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return destroy(executable); }
CUresult cuGraphLaunch(CUgraphExec, CUstream) { return count(state.replays, 1); }
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* parameters) {
  KernelNode& kernel = state.graph.at(positionOf(node));
  kernel.blocks = parameters->gridDimX;
  kernel.words = wordsOf(parameters->func, parameters->kernelParams);
  if (kernel.blocks % kernel.cluster != 0) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
  return requireFit(parameters->func, parameters->gridDimX, parameters->blockDimX,
                    parameters->sharedMemBytes);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  state.lastMap = {{extents, extents + rank},
                   {strides, strides + rank - 1},
                   {box, box + rank},
                   {steps, steps + rank},
                   {},
                   {},
                   swizzle};
  return *std::max_element(box, box + rank) > 256 ? CUDA_ERROR_INVALID_VALUE
                                                  : encode(map, type, address, box[0]);
}
CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                 void* address, const cuuint64_t* extents,
                                 const cuuint64_t* strides, const int* lower, const int* upper,
                                 cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps,
                                 CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  state.lastMap = {{extents, extents + rank},
                   {strides, strides + rank - 1},
                   {channels, pixels},
                   {steps, steps + rank},
                   {lower, lower + rank - 2},
                   {upper, upper + rank - 2},
                   swizzle};
  return pixels > 1024 ? CUDA_ERROR_INVALID_VALUE : encode(map, type, address, channels);
}
