// A stand-in for NVML, which tells of FakeDriver::cards.

#include <cstdio>

#include "fake_driver.h"

namespace {

using smalti::internal::tests::FakeCard;

smalti::internal::tests::FakeDriver& state = smalti::internal::tests::fakeDriver();

enum Status { Success = 0, Uninitialised = 1, NoPermission = 4, InsufficientSize = 7 };

int give(const std::string& text, char* buffer, unsigned length) {
  return std::snprintf(buffer, length, "%s", text.c_str()) < static_cast<int>(length)
             ? Success
             : InsufficientSize;
}

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage, readability-identifier-naming): nvml.h names these
extern "C" {

int nvmlInit_v2() { return ++state.liveHandles, Success; }
int nvmlShutdown() { return --state.liveHandles, Success; }
int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = state.cards.size();
  return state.liveHandles > 0 ? Success : Uninitialised;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, FakeCard** card) {
  *card = &state.cards.at(index);
  return (*card)->permitted ? Success : NoPermission;
}
int nvmlDeviceGetName(FakeCard* card, char* name, unsigned length) {
  return give(card->name, name, length);
}
int nvmlDeviceGetUUID(FakeCard* card, char* uuid, unsigned length) {
  return give(card->uuid, uuid, length);
}
int nvmlDeviceGetCudaComputeCapability(FakeCard* card, int* major, int* minor) {
  *major = card->capability / 10;
  *minor = card->capability % 10;
  return Success;
}
}
// NOLINTEND(misc-use-internal-linkage, readability-identifier-naming)
