#include "engine/runtime/loading/loaded_model.h"

#include <ranges>

#include "engine/runtime/loading/background.h"
#include "engine/runtime/loading/encoding.h"
#include "engine/support/digest.h"

namespace smalti::internal::engine {

LoadedModel::LoadedModel(ModelRecord record, Origin origin, std::shared_ptr<Loader> loader,
                         bool mayCompileAhead)
    : record_(std::move(record)),
      key_(std::move(origin.key)),
      loader_(std::move(loader)),
      mayCompileAhead_(mayCompileAhead),
      outline_{.device = loader_->device,
               .inputs = record_.inputs,
               .outputs = record_.outputs,
               .states = record_.states,
               .stepByStep = loader_->settings.stepByStep,
               .mostRunBytes = loader_->settings.mostRunBytes},
      compiler_(std::make_shared<Compiler>(std::exchange(origin.compiler, {}))) {
  if (!record_.script.empty()) {
    const auto script = std::make_shared<Script>();
    Coder(record_.script).code(*script);
    outline_.script = script;
    outline_.hostSteps = hostStepsOf(*script);
  }
  if (!record_.general) return;
  general_ = load(0, *record_.general, std::move(origin.general),
                  record_.isClosed ? std::move(compiler_) : compiler_);
  if (loader_->settings.compilesInBackground && !loader_->settings.tune && mayCompileAhead_)
    loadedGraphOf(*general_->graph).prepareStandIn();
}

LoadedModel::~LoadedModel() {
  if (loader_->settings.compilesInBackground) cancelBackground(loader_.get());
}

void LoadedModel::awaitCompilation() const {
  if (loader_->settings.compilesInBackground) awaitBackground(loader_.get());
}

std::optional<Graph> LoadedModel::symbolicGraph() const {
  return general_ && compiler_ ? compiler_->get()->generalGraph() : std::nullopt;
}

std::string LoadedModel::keyOf(std::string_view what, int number) const {
  return key_.empty() ? "" : fmt::format("{} {} {}", what, number, key_);
}

std::shared_ptr<const Segment> LoadedModel::load(int position, const SegmentRecord& record,
                                                 SegmentCompilers compilers,
                                                 std::shared_ptr<const Compiler> source) const {
  const auto segment = std::make_shared<Segment>(record.segment);
  if (!record.graph) return segment;
  const bool isNew = compilers.graph != nullptr;
  using Compilers = Lazy<SegmentCompilers>;
  const auto both = isNew ? std::make_shared<Compilers>([compilers] { return compilers; })
                          : std::make_shared<Compilers>([source, position, record] {
                              return source->get()->retrace(position, record);
                            });
  source = nullptr;
  const std::string key = key_.empty() ? "" : digestOf({key_, encode(position, record)});
  const auto loadGraph = [&](GraphRecord graph, std::shared_ptr<const LoadedGraph> placer,
                             bool isPlacer) {
    graph.use.compilesAhead &= mayCompileAhead_;
    LoadedGraph::Origin origin{
        isPlacer && !key.empty() ? "placer " + key : key,
        [both, isPlacer] { return isPlacer ? both->get().placer : both->get().graph; }, isNew};
    return std::make_shared<LoadedGraph>(std::move(graph), std::move(origin), loader_,
                                         std::move(placer));
  };
  segment->graph = loadGraph(*record.graph,
                             record.placer ? loadGraph(*record.placer, {}, true) : nullptr, false);
  return segment;
}

LoadedModel::Site& LoadedModel::siteAt(int position) const {
  const auto [site, isNew] = sites_.try_emplace(position);
  if (const auto stored = isNew ? loader_->findRecord(keyOf("segments", position)) : std::nullopt) {
    auto records = decode<std::vector<SegmentRecord>>(stored->text());
    for (SegmentRecord& it : records | std::views::reverse)
      site->second.entries.add({std::move(it)});
  }
  return site->second;
}

std::shared_ptr<const Segment> LoadedModel::segmentFor(int position, Operands& operands) const {
  SymbolValues symbols;
  if (general_ && general_->admits(operands, symbols)) return general_;
  if (!compiler_) refuseInputs(general_->graph->graph(), operands);

  ShapeLimits pins = record_.limits;
  const bool decodes =
      record_.hasKvCaches && pinDecode(pins, outline_.inputs, outline_.states,
                                       operands.firstViews(outline_.inputs.size()));
  // Any wait for the values is then over before other sessions can be waiting for the lock.
  for (const SlotId slot : record_.inputsByValue) operands.elementsOf(slot);

  const std::scoped_lock lock(mutex_);
  auto& entries = siteAt(position).entries;
  Site::Entry* known = entries.find([&](const Site::Entry& entry) {
    return entry.record.pins == pins && entry.record.segment.admits(operands, symbols);
  });
  if (known != nullptr) {
    if (!known->segment) known->segment = load(position, known->record, {}, compiler_);
    return known->segment;
  }
  auto [record, compilers] = compiler_->get()->specialise(position, operands, pins, decodes);
  const std::shared_ptr<const Segment> segment =
      load(position, record, std::move(compilers), compiler_);
  record.segment.source = {};
  if (!outline_.script->isOneGraph)
    entries.removeIf(
        [&](const Site::Entry& old) { return segment->supersedes(old.record.segment); });
  entries.add({std::move(record), segment});
  if (!key_.empty())
    loader_->keepRecord(keyOf("segments", position), encode(mapped(entries, &Site::Entry::record)));
  return segment;
}

const Content& LoadedModel::constant(SlotId slot) const {
  const std::scoped_lock lock(mutex_);
  Content& content = constants_[slot];
  if (!std::holds_alternative<std::monostate>(content)) return content;
  const std::string key = keyOf("constant", slot);
  if (const auto stored = loader_->findRecord(key)) return content = decode<Datum>(stored->text());
  const Datum made = compiler_->get()->constant(slot);
  if (!key.empty()) loader_->keepRecord(key, encode(made));
  return content = made;
}

}  // namespace smalti::internal::engine
