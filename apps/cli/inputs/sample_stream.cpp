#include "cli/inputs/sample_stream.h"

#include <algorithm>
#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>
#include <future>
#include <utility>

#include "cli/inputs/inputs.h"
#include "cli/inputs/sample_names.h"
#include "cli/outputs/text.h"
#include "common/progress.h"
#include "common/samples.h"

namespace smalti::cli {
namespace {

/// Each holds a whole decoded photograph.
constexpr int mostReaders = 32;
constexpr int64_t mostBytesAhead = 256 << 20;

/// The command line's inputs, divided into those of every sample and those that differ.
struct Division {
  Assignment common;
  std::vector<std::string> sources;
  std::vector<Port> ports;  ///< Optional, unless each sample must have a file for it
};

/// Whether `text` is a whole -i flag, with no "NAME=" before it.
bool isUnnamed(const std::string& text, const Arguments& arguments) {
  return std::ranges::count(arguments.inputs, text) > 0;
}

/// The port, if any, whose -i flag names samples and not an input that they share.
std::optional<size_t> varyingPortOf(const Arguments& arguments, const std::vector<Port>& ports,
                                    const Assignment& given) {
  std::optional<size_t> varying, lastUnnamed;
  bool isComplete = true;
  for (size_t i = 0; i < ports.size(); ++i) {
    isComplete &= given[i] || ports[i].optional;
    if (!given[i]) continue;
    if (isUnnamed(*given[i], arguments)) lastUnnamed = i;
    if (isManySamples(*given[i]) && std::exchange(varying, i)) {
      invalidInput(
          "two inputs are each given many files: put each sample in a folder of its own, "
          "with NAME.npy for each input");
    }
  }
  if (varying || !isComplete || arguments.sampleSources.empty()) return varying;
  // A shell turns `-i *.jpg` into one flag, which takes the last port, and then samples.
  if (!lastUnnamed)
    invalidInput("no input of the model is left for {} to give", arguments.sampleSources[0]);
  return lastUnnamed;
}

Division divide(const Arguments& arguments, const std::vector<Port>& ports) {
  Division division{assignInputs(arguments.inputs, ports), arguments.sampleSources, ports};
  auto& [common, sources, wanted] = division;
  if (const std::optional<size_t> varying = varyingPortOf(arguments, ports, common)) {
    // An unnamed folder may hold a folder for each sample, with the other inputs too.
    for (size_t i = 0; i < ports.size() && !isUnnamed(*common[*varying], arguments); ++i) {
      if (!common[i] && !ports[i].optional) refuseMissing(ports[i]);
    }
    sources.insert(sources.begin(), *std::exchange(common[*varying], std::nullopt));
    wanted[*varying].optional = false;
  }
  for (size_t i = 0; i < ports.size(); ++i) wanted[i].optional |= common[i].has_value();
  return division;
}

int readersFor(const Arguments& arguments) {
  const int threads = arguments.options.threads;
  return std::clamp<int>(threads > 0 ? threads : std::thread::hardware_concurrency(), 1,
                         mostReaders);
}

}  // namespace

struct SampleStream::State {
  State(const Arguments& arguments, const std::vector<Port>& ports, int64_t ahead)
      : division(divide(arguments, ports)),
        ports(ports),
        images(arguments.images),
        names(division.sources, division.ports),
        mostAhead(ahead + readersFor(arguments)),
        window(readersFor(arguments)),
        readers(readersFor(arguments)) {
    for (const auto& text : division.common)
      common.push_back(text ? readGiven(*text, ports[common.size()], images) : Value());
  }

  Sample read(const std::string& name) const {
    Sample sample{name, {}, common};
    attempt(sample, [&] {
      const std::vector<std::string> files = filesOfSample(name, division.ports);
      for (size_t i = 0; i < files.size(); ++i) {
        const std::string& file = sample.files.emplace_back(division.common[i].value_or(files[i]));
        if (!division.common[i] && !file.empty())
          sample.inputs[i] = readInput(file, ports[i], images);
      }
    });
    return sample;
  }

  /// Waits for a name only if it `mayWait` and nothing is being read.
  void readAhead(bool mayWait) {
    while (std::ssize(reads) < window) {
      const std::optional<std::string> name = names.next(mayWait && reads.empty());
      if (!name) return;
      std::packaged_task<Sample()> task([this, name] { return read(*name); });
      reads.push_back(task.get_future());
      boost::asio::post(readers, [task = std::move(task)]() mutable { task(); });
    }
  }

  const Division division;
  const std::vector<Port> ports;
  const ImageFlags images;
  std::vector<Value> common;
  SampleNames names;
  const int64_t mostAhead;
  int64_t window;
  std::deque<std::future<Sample>> reads;
  int64_t finished = 0, failed = 0;
  Exit status = Exit::Done;
  boost::asio::thread_pool readers;  ///< Last, since it waits for the reads that use the rest
};

bool hasSamples(const Arguments& arguments, const std::vector<Port>& ports) {
  return !divide(arguments, ports).sources.empty();
}

SampleStream::SampleStream(const Arguments& arguments, const std::vector<Port>& ports,
                           int64_t ahead)
    : state_(std::make_unique<State>(arguments, ports, ahead)) {}

SampleStream::~SampleStream() = default;

std::optional<Sample> SampleStream::next() {
  State& state = *state_;
  state.readAhead(/*mayWait=*/true);
  if (state.reads.empty()) return std::nullopt;
  Sample sample = state.reads.front().get();
  state.reads.pop_front();
  state.window = std::clamp<int64_t>(mostBytesAhead / (bytesOf(sample) + 1), 1, state.mostAhead);
  state.readAhead(/*mayWait=*/false);
  return sample;
}

void SampleStream::finish(const Sample& sample) {
  State& state = *state_;
  if (sample.error) {
    const std::string_view message = sample.error->what();
    printNotice(message.starts_with(sample.name) ? message : sample.name + ": " + message.data());
    if (state.failed++ == 0) state.status = exitFor(sample.error->kind());
  }
  Progress::count("samples", ++state.finished, state.names.count());
}

Exit SampleStream::conclude() const {
  if (state_->finished == 0) invalidInput("the list on the standard input names no sample");
  if (state_->failed > 0)
    printNotice(
        fmt::format("{} of {} failed", state_->failed, countOf(state_->finished, "sample")));
  return state_->status;
}

int64_t bytesOf(const Sample& sample) {
  int64_t bytes = 0;
  for (const Value& input : sample.inputs) {
    for (const Tensor& tensor : tensorsIn(input)) bytes += tensor.bytes();
  }
  return bytes;
}

void attempt(Sample& sample, const std::function<void()>& work) try {
  work();
} catch (const Error& error) {
  if (error.kind() == ErrorKind::Internal)
    throw Error(error.kind(), fmt::format("{}: {}", sample.name, error.what()));
  sample.error = error;
} catch (const std::filesystem::filesystem_error& error) {
  sample.error = Error(ErrorKind::InvalidInput, describe(error));
}

}  // namespace smalti::cli
