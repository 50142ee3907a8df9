#include "engine/runtime/loading/loaded_model.h"

#include <ranges>

#include "engine/runtime/loading/background.h"
#include "engine/runtime/loading/declared_sizes.h"
#include "engine/runtime/loading/encoding.h"
#include "engine/support/digest.h"

namespace smalti::internal::engine {
namespace {

constexpr std::string_view savedSegments = "saved segments", cachedSegments = "segments";

}  // namespace

LoadedModel::LoadedModel(ModelRecord record, Origin origin, std::shared_ptr<Loader> loader,
                         bool mayCompileAhead)
    : record_(std::move(record)),
      key_(std::move(origin.key)),
      wideningAdvice_(std::move(origin.wideningAdvice)),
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
    outline_.hostSteps = hostStepsOf(*script, origin.libraryStep);
  }
  if (!record_.general) return;
  general_ = load(0, *record_.general, origin.general,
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

bool LoadedModel::rowsAreIndependent() const {
  if (!general_ || !compiler_ || !record_.states.empty()) return false;
  const std::string key = keyOf("independent rows", 0);
  if (const auto stored = loader_->findRecord(key)) return decode<bool>(stored->text());
  const bool proven = compiler_->get()->provesRowsIndependent();
  loader_->keepRecord(key, encode(proven));
  return proven;
}

std::string LoadedModel::keyOf(std::string_view what, int number) const {
  return key_.empty() ? "" : fmt::format("{} {} {}", what, number, key_);
}

std::shared_ptr<const Segment> LoadedModel::load(int position, const SegmentRecord& record,
                                                 const SegmentCompilers& compilers,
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
  const auto graphOf = [&](GraphRecord graph, const std::string& name, auto member,
                           std::shared_ptr<const LoadedGraph> placer) {
    graph.use.compilesAhead &= mayCompileAhead_;
    LoadedGraph::Origin origin{key.empty() ? "" : name + key,
                               [both, member] { return both->get().*member; }, isNew};
    return std::make_shared<LoadedGraph>(std::move(graph), std::move(origin), loader_,
                                         std::move(placer));
  };
  segment->graph = graphOf(
      *record.graph, "graph ", &SegmentCompilers::graph,
      record.placer ? graphOf(*record.placer, "placer ", &SegmentCompilers::placer, {}) : nullptr);
  return segment;
}

LoadedModel::Site& LoadedModel::siteAt(int position) const {
  constexpr size_t mostSegments = 16;
  const Recent<Entry> none(loader_->settings.writesArchive() ? SIZE_MAX : mostSegments);
  const auto [place, isNew] = sites_.try_emplace(position, Site{.entries = none});
  Site& site = place->second;
  if (!isNew) return site;
  const auto recordsOf = [&](std::string_view what) {
    const auto stored = loader_->findRecord(keyOf(what, position));
    using Records = std::vector<SegmentRecord>;
    return stored ? decode<Records>(stored->text()) : Records();
  };
  for (SegmentRecord& it : recordsOf(savedSegments)) site.saved.push_back({std::move(it)});
  std::vector<SegmentRecord> cached = recordsOf(cachedSegments);
  for (SegmentRecord& it : cached | std::views::reverse) site.entries.add({std::move(it)});
  return site;
}

void LoadedModel::refuse(const Operands& operands) const try {
  refuseInputs(general_->graph->graph(), operands);
} catch (const Error& error) {
  throw Error(error.kind(), error.what() + (record_.limits.empty() ? "" : wideningAdvice_));
}

std::shared_ptr<const Segment> LoadedModel::segmentFor(int position, Operands& operands) const {
  SymbolValues symbols;
  if (general_ && general_->admits(operands, symbols)) return general_;
  if (general_ && (!compiler_ || !mayPin(record_.inputs, operands))) refuse(operands);

  ShapeLimits pins = record_.limits;
  const bool decodes =
      record_.hasKvCaches && pinDecode(pins, outline_.inputs, outline_.states,
                                       operands.firstViews(outline_.inputs.size()));
  // Any wait for the values is then over before other sessions can be waiting for the lock.
  for (const SlotId slot : record_.inputsByValue) operands.elementsOf(slot);

  const std::scoped_lock lock(mutex_);
  Site& site = siteAt(position);
  Recent<Entry>& entries = site.entries;
  const auto serves = [&](const Entry& entry) {
    return entry.record.pins == pins && entry.record.segment.admits(operands, symbols);
  };
  const auto saved = std::ranges::find_if(site.saved, serves);
  Entry* known = saved != site.saved.end() ? &*saved : entries.find(serves);
  if (known != nullptr) {
    if (!known->segment) known->segment = load(position, known->record, {}, compiler_);
    return known->segment;
  }
  auto [record, compilers] = compiler_->get()->specialise(position, operands, pins, decodes);
  const std::shared_ptr<const Segment> segment = load(position, record, compilers, compiler_);
  record.segment.source = {};
  if (!outline_.script->isOneGraph)
    entries.removeIf([&](const Entry& old) { return segment->supersedes(old.record.segment); });
  entries.add({std::move(record), segment});
  if (!key_.empty())
    loader_->keepRecord(
        keyOf(loader_->settings.writesArchive() ? savedSegments : cachedSegments, position),
        encode(mapped(entries, &Entry::record)));
  return segment;
}

const Content& LoadedModel::constant(SlotId slot) const {
  const std::scoped_lock lock(mutex_);
  Content& content = constants_[slot];
  if (!std::holds_alternative<std::monostate>(content)) return content;
  const std::string key = keyOf("constant", slot);
  if (const auto stored = loader_->findRecord(key)) {
    const auto [tensor, provenance] = decode<std::pair<Tensor, Provenance>>(stored->text());
    return content = Datum{tensor, false, provenance};
  }
  const Datum made = compiler_->get()->constant(slot);
  if (!key.empty()) loader_->keepRecord(key, encode(Tensor(made.tensor), made.provenance));
  return content = made;
}

}  // namespace smalti::internal::engine
