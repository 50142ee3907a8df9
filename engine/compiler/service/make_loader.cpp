#include "engine/compiler/service/make_loader.h"

#include "codegen/backends/compile.h"
#include "codegen/tile/builder.h"
#include "engine/compiler/cache/disk_cache.h"
#include "engine/devices/common/gpus.h"

namespace smalti::internal::engine {
namespace {

class ModelCache final : public Store {
 public:
  ModelCache(const Device& device, const Settings& settings, bool keepsModel)
      : format_(device.codeFormat()),
        keepsModel_(keepsModel && weights_.keepsAny()),  // Records hold constants too
        engine_(settings.archiveDigest) {}

  std::optional<importers::FileBytes> find(Kind kind, const std::string& key) override {
    return takes(kind) ? cacheOf(kind).read(scopeOf(kind) + key) : std::nullopt;
  }
  bool holds(Kind kind, const std::string& key) const override {
    return takes(kind) && cacheOf(kind).holds(scopeOf(kind) + key);
  }
  std::optional<Unread> open(const std::string& key) override { return weights_.open(key); }
  bool makeRoom(int64_t bytes) override {
    // To look through the folder is not worth while for a few biases.
    constexpr int64_t leastWorthTrimming = 1 << 20;
    return keepsModel_ && (bytes < leastWorthTrimming || weights_.makeRoom(bytes));
  }
  void keep(Kind kind, const std::string& key, std::string_view bytes) override {
    if (takes(kind)) cacheOf(kind).write(scopeOf(kind) + key, bytes);
  }

 private:
  bool takes(Kind kind) const { return kind == Kind::Code ? !format_.empty() : keepsModel_; }
  const DiskCache& cacheOf(Kind kind) const { return kind == Kind::Weights ? weights_ : kernels_; }
  /// What is compiled beside a saved engine follows that engine's tuned choices.
  std::string scopeOf(Kind kind) const {
    return kind == Kind::Code ? format_ : kind == Kind::Record ? engine_ : "";
  }

  const DiskCache kernels_ = DiskCache::ofKernels(), weights_ = DiskCache::ofWeights();
  const std::string format_;
  const bool keepsModel_;
  const std::string engine_;
};

}  // namespace

std::string obstacleToCompiling(const codegen::Target& target) {
  // Its linker is another program, which may be missing or too old for our code objects.
  if (target.architecture != codegen::Architecture::Amd) return {};
  return obstacleTo([&] { codegen::compile(codegen::Builder({}, "empty").finish({}), target); });
}

std::shared_ptr<Loader> makeLoader(std::shared_ptr<const Device> device, Settings settings,
                                   const std::string& modelDigest) {
  // An engine that is being written must be given everything, and so must find nothing.
  auto cache = std::make_shared<ModelCache>(
      *device, settings, hasRecords(settings, modelDigest) && !settings.writesArchive());
  return std::make_shared<Loader>(std::move(device), std::move(settings), std::move(cache));
}

}  // namespace smalti::internal::engine
