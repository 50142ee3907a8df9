#include "engine/runtime/executor/flights.h"

#include <algorithm>
#include <utility>

namespace smalti::internal::engine {
namespace {

using codegen::Fault;

std::string describe(Fault fault, const std::string& origins) {
  if (fault == Fault::Overflow) {
    return fmt::format(
        "a number overflows float16 in {}: keep those nodes in float32 with --wide "
        "(Options::wideNodes), "
        "find all such nodes with --samples, or use bf16",
        origins);
  }
  const bool division = fault == Fault::DivisionByZero;
  return fmt::format(
      "{} in {}", division ? "an integer is divided by zero" : "an index is out of range", origins);
}

}  // namespace

FaultWords::FaultWords(const Device& device, const std::vector<KernelOutline>& kernels)
    : kernels_(kernels),
      memory_(device.allocate((Flights::most * kernels.size() + 1) * sizeof(Fault),
                              MemoryKind::Pinned)) {
  std::fill(of(0).data(), spare() + 1, Fault::None);
}

std::span<Fault> FaultWords::of(size_t flight) const {
  return {reinterpret_cast<Fault*>(memory_.get()) + flight * kernels_.size(), kernels_.size()};
}

Fault* FaultWords::spare() const { return of(Flights::most).data(); }

std::string FaultWords::first(size_t flight) const {
  const std::span<Fault> words = of(flight);
  const auto set = std::ranges::find_if(words, [](Fault word) { return word != Fault::None; });
  return set == words.end() ? std::string()
                            : describe(*set, briefly(kernels_[set - words.begin()].origins));
}

std::string Flights::Flight::fault() const {
  for (const FaultWords* words : watched) {
    if (std::string found = words->first(number); !found.empty()) return found;
  }
  return {};
}

std::string Flights::Flight::takeFault() {
  std::string found = fault();
  if (!found.empty()) {
    for (const FaultWords* words : watched) std::ranges::fill(words->of(number), Fault::None);
  }
  watched.clear();
  return found;
}

Flights::Flights(const Device& device, Spoilage* spoilage)
    : device_(device), spoilage_(spoilage), queue_(device.createQueue()), current_(&addFlight()) {}

Flights::Flight& Flights::addFlight() {
  return flights_.emplace_back(Flight{Lane(device_, *queue_, !flights_.empty()), flights_.size()});
}

Flights::Flight& Flights::idleFlight() {
  const auto oldest =
      std::ranges::min_element(flights_.begin() + 1, flights_.end(), {}, &Flight::ticket);
  if (oldest != flights_.end() && oldest->ticket == 0) return *oldest;
  if (flights_.size() < most) return addFlight();
  land(*oldest);
  return *oldest;
}

void Flights::begin(Manner manner) {
  hasStarted_ = false;
  launches_ = 0;
  manner_ = manner;
  device_.checkProcess();
  current_ = manner == Manner::Submitted ? &idleFlight() : &flights_.front();
  if (manner != Manner::Awaited || lastOrder_ == 0) return;
  for (Flight& other : flights_) {  // Those whose fault words or states this run shares
    if (other.order != 0 && (&other == current_ || spoilage_ != nullptr)) land(other);
  }
}

void Flights::awaitWriters(TensorViews tensors) {
  if (lastOrder_ == 0) return;
  for (Flight& other : flights_) {
    if (&other != current_ && other.lane.owes(tensors)) land(other);
  }
}

Lane& Flights::lane() {
  if (spoilage_ != nullptr) spoilage_->check();
  hasStarted_ = true;
  return current_->lane;
}

Fault* Flights::watch(const FaultWords& words) {
  hasStarted_ = true;
  ++launches_;
  std::vector<const FaultWords*>& watched = current_->watched;
  if (std::ranges::find(watched, &words) == watched.end()) watched.push_back(&words);
  return words.of(current_->number).data();
}

void Flights::settle() {
  // So far any fault is that of an earlier enqueued run, and is for `finish` to report.
  if (!hasLaunched() && current_->order != 0) land(*current_);
  queue_->finish();
  if (const std::string fault = current_->fault(); !fault.empty()) ops::invalidInput("{}", fault);
}

void Flights::pace() {
  // A run that is stopped still waits for all that it has queued.
  const int64_t mostAhead = manner_ == Manner::Awaited ? 8 : 1024;
  if (launches_ % mostAhead == 0 || !current_->fault().empty()) settle();
}

std::string Flights::complete() {
  current_->lane.complete();
  return current_->takeFault();
}

uint64_t Flights::submitted() {
  current_->order = ++lastOrder_;
  return current_->ticket = ++lastTicket_;
}

void Flights::enqueued() {
  if (current_->order == 0) current_->order = ++lastOrder_;
  if (device_.usesHostMemory()) land(*current_);
}

void Flights::abandon() {
  if (!std::exchange(hasStarted_, false)) return;
  current_->lane.complete();
  queue_->finish();
  if (current_->order != 0) land(*current_);  // Any fault may be that of an earlier enqueued run
  current_->takeFault();
}

void Flights::land(Flight& flight) {
  const uint64_t order = std::exchange(flight.order, 0);
  const uint64_t ticket = std::exchange(flight.ticket, 0);
  const bool renewedStates = spoilage_ != nullptr && order != 0;
  for (Flight& other : flights_) {
    if (renewedStates && other.order != 0 && other.order < order) land(other);  // It may spoil this
  }
  flight.lane.complete();
  std::string fault = flight.takeFault();
  if (renewedStates && *spoilage_) {
    fault = spoilage_->message;
  } else if (renewedStates && !fault.empty()) {
    spoilage_->blame(fault);
  }
  if (!fault.empty()) unreported_.emplace(ticket, std::move(fault));
}

void Flights::report(uint64_t ticket) {
  if (const auto fault = unreported_.extract(ticket)) ops::invalidInput("{}", fault.mapped());
}

void Flights::wait(uint64_t ticket) {
  if (ticket == 0 || ticket > lastTicket_)
    ops::invalidInput("the session never gave ticket {}", ticket);
  for (Flight& flight : flights_) {
    if (flight.ticket == ticket) land(flight);
  }
  report(ticket);
}

void Flights::drain() {
  for (Flight& flight : flights_) land(flight);
}

void Flights::release() {
  drain();
  for (Flight& flight : flights_) flight.lane.release();
}

void Flights::finish() {
  drain();
  if (!unreported_.empty()) report(unreported_.begin()->first);
}

}  // namespace smalti::internal::engine
