#include "engine/devices/opencl/context.h"

#include <algorithm>
#include <chrono>

#include "codegen/tile/program.h"

namespace smalti::internal::engine::opencl {
namespace {

/// The host's memory that a replay's kernels use: tensors in place, and fault words.
class Loans {
 public:
  struct Loan {
    int64_t bytes = 0;
    bool written = false;
    Owned<cl_mem> buffer;
  };

  Loans(const Context& context, cl_command_queue queue) : context_(context), queue_(queue) {}
  Loans(const Loans&) = delete;
  /// Nothing may still be using the memory when its owner has it back.
  ~Loans() {
    if (any()) loader().clFinish(queue_);
  }

  bool any() const { return !loans_.empty(); }

  /// Every request comes before the first bufferAt.
  void request(std::byte* host, int64_t bytes, bool written) {
    Loan& loan = loans_[host];
    loan.bytes = std::max(loan.bytes, bytes);
    loan.written |= written;
  }

  cl_mem bufferAt(std::byte* host) {
    Loan& loan = loans_.at(host);
    if (!loan.buffer && loan.bytes > 0)
      loan.buffer = context_.borrow(host, loan.bytes, loan.written);
    return loan.buffer.get();
  }

  /// Returns when the host can see what the kernels wrote.
  void repay() {
    for (const auto& [host, loan] : loans_) {
      if (!loan.written || !loan.buffer) continue;
      cl_int status = CL_SUCCESS;
      void* mapped = loader().clEnqueueMapBuffer(queue_, loan.buffer.get(), CL_FALSE, CL_MAP_READ,
                                                 0, loan.bytes, 0, nullptr, nullptr, &status);
      check(status, runningKernels);
      SMALTI_OPENCL(clEnqueueUnmapMemObject, queue_, loan.buffer.get(), mapped, 0, nullptr,
                    nullptr);
    }
    if (any()) check(loader().clFinish(queue_), runningKernels);
  }

 private:
  const Context& context_;
  cl_command_queue queue_;
  std::map<std::byte*, Loan> loans_;
};

/// A kernel object holds its arguments, so each launch has one. They are the Signature's, with a
/// buffer for each address; then an offset for each of those buffers; then the local memory.
class KernelCall {
 public:
  KernelCall(const Context& context, const Launch& launch)
      : context_(context),
        launch_(launch),
        loaded_(static_cast<const LoadedKernel&>(*launch.function)),
        kernel_(create("clCreateKernel", loader().clCreateKernel, loader().clReleaseKernel,
                       loaded_.program.get(), loaded_.name.c_str())) {
    SMALTI_OPENCL(clSetKernelArg, kernel_.get(), launch.words.size() + loaded_.written.size(),
                  std::max<int64_t>(launch.localBytes, codegen::bufferAlignment), nullptr);
  }

  void rebind(const Launch& launch) {
    launch_.words = launch.words;
    launch_.blocks = launch.blocks;
    launch_.bufferBytes = launch.bufferBytes;
  }

  /// An address may name another buffer than it did last time, so every one is looked up again.
  void prepare(Loans& loans) {
    onHost_.clear();
    for (size_t word = 0; word < launch_.words.size(); ++word) {
      if (word >= loaded_.written.size()) {
        set(word, launch_.words[word]);
      } else if (const Place place = context_.placeOf(addressAt(word)); place.buffer) {
        setPlace(word, place);
      } else {
        const bool isFault = word == launch_.bufferBytes.size();
        loans.request(addressAt(word),
                      isFault ? int64_t{sizeof(codegen::Fault)} : launch_.bufferBytes[word],
                      loaded_.written[word]);
        onHost_.push_back(word);
      }
    }
  }

  void start(cl_command_queue queue, Loans& loans, bool waits) {
    for (const size_t word : onHost_) setPlace(word, {loans.bufferAt(addressAt(word))});
    const size_t block = launch_.threads, grid = block * launch_.blocks;
    cl_int status = loader().clEnqueueNDRangeKernel(queue, kernel_.get(), 1, nullptr, &grid, &block,
                                                    0, nullptr, nullptr);
    if (status == CL_SUCCESS && waits) status = loader().clFinish(queue);
    if (status == CL_SUCCESS) return;
    check(status, fmt::format("running {} ({} blocks of {} threads, {} shared bytes)",
                              launch_.label, launch_.blocks, launch_.threads, launch_.localBytes));
  }

 private:
  std::byte* addressAt(size_t word) const {
    return reinterpret_cast<std::byte*>(launch_.words[word]);
  }

  template <class Argument>
  void set(size_t position, const Argument& argument) {
    // NOLINTNEXTLINE(bugprone-sizeof-expression): a buffer is passed as its handle
    SMALTI_OPENCL(clSetKernelArg, kernel_.get(), position, sizeof argument,
                  static_cast<const void*>(&argument));
  }

  void setPlace(size_t word, const Place& place) {
    set(word, place.buffer);
    set(launch_.words.size() + word, uint64_t{place.offset});
  }

  const Context& context_;
  Launch launch_;
  const LoadedKernel& loaded_;
  Owned<cl_kernel> kernel_;
  std::vector<size_t> onHost_;  ///< Positions among the words
};

class Calls : public Recording {
 public:
  Calls(const Context& context, cl_command_queue queue, std::span<const Launch> launches,
        bool stepByStep)
      : context_(context), queue_(queue), stepByStep_(stepByStep) {
    for (const Launch& launch : launches) calls_.emplace_back(context, launch);
  }

  void rebind(int position, const Launch& launch) override { calls_[position].rebind(launch); }

  void replay() override {
    Loans loans(context_, queue_);
    for (KernelCall& call : calls_) call.prepare(loans);
    // A driver may read borrowed memory at once, and an earlier copy may still be writing it.
    if (loans.any()) check(loader().clFinish(queue_), runningKernels);
    for (KernelCall& call : calls_) call.start(queue_, loans, stepByStep_);
    SMALTI_OPENCL(clFlush, queue_);
    loans.repay();
  }

 private:
  const Context& context_;
  cl_command_queue queue_;
  bool stepByStep_;
  std::vector<KernelCall> calls_;
};

class OpenClQueue : public Queue {
 public:
  explicit OpenClQueue(const Context& context) : context_(context), queue_(context.createQueue()) {}

  std::unique_ptr<Recording> record(std::span<const Launch> launches, bool stepByStep) override {
    return std::make_unique<Calls>(context_, queue_.get(), launches, stepByStep);
  }

  void copy(std::byte* to, const std::byte* from, int64_t bytes) override {
    context_.copy(queue_.get(), to, from, bytes);
    SMALTI_OPENCL(clFlush, queue_.get());
  }

  void divert(ForeignStream stream, const std::function<void()>& work) override {
    if (stream != nullptr)
      ops::unsupported("an OpenCL device has a context of its own, and takes only a null stream");
    work();
    finish();
  }

  /// By the host's clock: a queue that can be profiled is slower at all times.
  double time(const std::function<void()>& work) override {
    finish();
    const auto start = std::chrono::steady_clock::now();
    work();
    finish();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  void follow(Queue& leader) override {
    const Owned<cl_event> reached = static_cast<OpenClQueue&>(leader).now();
    cl_event event = reached.get();
    SMALTI_OPENCL(clEnqueueBarrierWithWaitList, queue_.get(), 1, &event, nullptr);
  }

  void mark(size_t number) override {
    marks_.resize(std::max(marks_.size(), number + 1));
    marks_[number] = now();
  }

  void await(size_t number) override {
    cl_event event = marks_[number].get();
    check(loader().clWaitForEvents(1, &event), runningKernels);
  }

  void finish() override { check(loader().clFinish(queue_.get()), runningKernels); }

 private:
  /// Another queue may wait only for what has been flushed.
  Owned<cl_event> now() {
    cl_event event = nullptr;
    SMALTI_OPENCL(clEnqueueMarkerWithWaitList, queue_.get(), 0, nullptr, &event);
    Owned<cl_event> owned = own(event, loader().clReleaseEvent);
    SMALTI_OPENCL(clFlush, queue_.get());
    return owned;
  }

  const Context& context_;
  Owned<cl_command_queue> queue_;
  std::vector<Owned<cl_event>> marks_;
};

}  // namespace

std::unique_ptr<Queue> createQueue(const Context& context) {
  return std::make_unique<OpenClQueue>(context);
}

}  // namespace smalti::internal::engine::opencl
