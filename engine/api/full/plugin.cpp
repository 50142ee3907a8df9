// Users' operators come in, and errors cross between their code and ours.

#include <dlfcn.h>

#include <mutex>
#include <set>

#include "engine/api/full/tracer.h"
#include "importers/onnx/operators/operator_table.h"
#include "ops/support/fork.h"

namespace smalti {
namespace {

/// Runs a user's code. What it throws is an error of the engine's, so that it gets its context.
template <class Work>
decltype(auto) foreign(const Work& work) try {
  return work();
} catch (const Error& error) {
  throw ops::Error(error.kind() == ErrorKind::Unsupported ? ops::ErrorKind::Unsupported
                   : error.kind() == ErrorKind::Internal  ? ops::ErrorKind::Internal
                                                          : ops::ErrorKind::InvalidInput,
                   error.what());
} catch (const ops::Error&) {
  throw;
} catch (const std::exception& error) {
  ops::invalidInput("{}", error.what());
} catch (...) {
  ops::invalidInput("the plugin threw something that is not a std::exception");
}

}  // namespace

void registerOperator(const std::string& domain, const std::string& name,
                      std::function<void(tile::Kernel&)> define) try {
  if (!define) ops::invalidInput("cannot register \"{}\" without a function", name);
  importers::addCustomOperator(
      domain, name, [name, define = std::move(define)](const importers::Node& node) {
        return foreign([&] { return tile::Tracer::import(name, define, node); });
      });
} catch (...) {
  detail::rethrowPublicly();
}

void loadPlugin(const std::filesystem::path& library) try {
  const ops::ForkDelay delay;
  static std::recursive_mutex mutex;  // A plugin may load others
  static std::set<void*> started;
  const std::scoped_lock lock(mutex);
  // Given a bare name, the loader would search the system's folders instead of this one.
  void* handle = dlopen(std::filesystem::absolute(library).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) ops::invalidInput("cannot load the plugin: {}", dlerror());
  void* entry = dlsym(handle, "smaltiRegisterOperators");
  if (entry == nullptr) ops::invalidInput("it is not a plugin: it lacks smaltiRegisterOperators");
  if (started.contains(entry)) return;
  foreign(reinterpret_cast<decltype(&smaltiRegisterOperators)>(entry));
  started.insert(entry);
} catch (...) {
  detail::rethrowPublicly(library);
}

}  // namespace smalti
