#include "engine/api/runtime/missing_code.h"

#include <algorithm>

namespace smalti::detail {
namespace {

constexpr std::string_view withSamples = " --samples FOLDER";

/// As one word of a shell's.
std::string asWord(std::string_view text) {
  const auto isPlain = [](unsigned char it) {
    return std::isalnum(it) || std::string_view("+,-./:@_").find(it) != std::string_view::npos;
  };
  if (std::ranges::all_of(text, isPlain)) return std::string(text);
  std::string word = "'";
  for (const char letter : text) word += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return word + "'";
}

class NoGraphCompiler final : public engine::GraphCompiler {
 public:
  explicit NoGraphCompiler(MissingCode missing) : missing_(std::move(missing)) {}

  std::vector<engine::Bucket> compile(std::span<const ops::SymbolValues> limits,
                                      Occasion) override {
    missing_.refuse("the engine has no code for " + engine::describeBucket(limits.front()),
                    withSamples);
  }
  engine::Bucket tune(const engine::Workbench&, const ops::SymbolValues&) override {
    ops::internalError("libsmalti-runtime was asked to tune");
  }

 private:
  MissingCode missing_;
};

class NoModelCompiler final : public engine::ModelCompiler {
 public:
  NoModelCompiler(MissingCode missing, const engine::ModelRecord& record)
      : missing_(std::move(missing)), inputs_(record.inputs), isOneGraph_(record.script.empty()) {
    if (record.general && record.general->graph) general_ = engine::portsOf(*record.general->graph);
  }

  engine::TracedSegment specialise(int, engine::Operands& operands, const engine::ShapeLimits&,
                                   bool) override {
    if (general_) {
      // Only a compiler could tell inputs that are wrong from those that need other code.
      try {
        engine::refuseInputs(*general_, operands);
      } catch (const ops::Error& error) {
        throw ops::Error(
            error.kind(),
            fmt::format("{}; if the model does take such inputs, rebuild the engine with "
                        "them among its samples: {}",
                        error.what(), missing_.command(withSamples)));
      }
    }
    std::vector<std::string> shapes;
    for (engine::SlotId slot = 0; slot < std::ssize(inputs_); ++slot) {
      const auto view = inputs_[slot].isGenerator() ? std::nullopt : operands.viewOf(slot);
      if (view) shapes.push_back(inputs_[slot].name + engine::listOf(view->shape));
    }
    missing_.refuse(fmt::format("the engine has no code for the {} of these inputs ({})",
                                isOneGraph_ ? "shapes or values" : "shapes or the branches",
                                engine::join(shapes)),
                    withSamples);
  }
  engine::SegmentCompilers retrace(int, const engine::SegmentRecord&) const override {
    const auto none = std::make_shared<NoGraphCompiler>(missing_);
    return {none, none};
  }
  engine::Datum constant(engine::SlotId) const override {
    missing_.refuse("the engine lacks a constant of the branch that these inputs take",
                    withSamples);
  }
  bool provesRowsIndependent() const override { return false; }

 private:
  MissingCode missing_;
  importers::Declarations inputs_;
  bool isOneGraph_;
  std::optional<ops::Graph> general_;  ///< The ports of the graph for most inputs
};

}  // namespace

std::string MissingCode::command(std::string_view flags, const std::string& target) const {
  const engine::saved::Manifest& manifest = file_->manifest();
  auto targets = ops::mapped(manifest.targets, &engine::saved::Target::name);
  if (!target.empty() && std::ranges::count(targets, target) == 0) targets.push_back(target);
  const std::string& name = file_->name();
  return fmt::format("smalti build {} -o {} --target {}{}{}{}",
                     name.empty() ? "ENGINE" : asWord(name),
                     engine::hasEnding(name, ".smalti") ? asWord(name) : "rebuilt.smalti",
                     asWord(engine::join(targets, ",")), manifest.isCompact ? " --compact" : "",
                     manifest.hadSamples && flags != withSamples ? withSamples : "", flags);
}

void MissingCode::refuse(std::string_view lack, std::string_view flags,
                         const std::string& target) const {
  if (file_->hasFailed()) file_->checkTheRest();
  const bool had = file_->manifest().hadSamples;
  const char* samples = flags != withSamples ? had ? " with its samples" : ""
                        : had                ? " with its samples and such inputs"
                                             : " with such inputs as samples";
  ops::unsupported("{}, and libsmalti-runtime cannot compile; rebuild the engine{}: {}", lack,
                   samples, command(flags, target));
}

std::shared_ptr<engine::ModelCompiler> MissingCode::asCompiler(
    const engine::ModelRecord& record) const {
  return std::make_shared<NoModelCompiler>(*this, record);
}

}  // namespace smalti::detail
