#pragma once

#include "engine/runtime/code/model_code.h"
#include "engine/runtime/loading/loaded_graph.h"

namespace smalti::internal::engine {

/// A model whose segments come from the stores, or else from its compiler when a run first needs
/// them.
class LoadedModel final : public ModelCode {
 public:
  struct Origin {
    std::string key;  ///< In the stores, or empty
    /// Called when something is first to be traced.
    std::function<std::shared_ptr<ModelCompiler>()> compiler;
    SegmentCompilers general;         ///< If that segment has just been traced
    StepMaker libraryStep = nullptr;  ///< For hostStepsOf
    /// Ends the error for inputs that do not fit, if the caller has limited their shapes.
    std::string wideningAdvice;
  };

  /// Unless it `mayCompileAhead`, each bucket waits for a run that needs it.
  LoadedModel(ModelRecord record, Origin origin, std::shared_ptr<Loader> loader,
              bool mayCompileAhead = true);
  ~LoadedModel() override;

  const ModelOutline& outline() const override { return outline_; }
  std::shared_ptr<const Segment> segmentFor(int position, Operands& operands) const override;
  const Content& constant(SlotId slot) const override;

  const ModelRecord& record() const { return record_; }
  /// The segment for most inputs, or null if it could not be made without any.
  const std::shared_ptr<const Segment>& general() const { return general_; }
  /// As the API's Model has it.
  bool rowsAreIndependent() const;
  /// Waits for what is being compiled in the background.
  void awaitCompilation() const;

 private:
  using Compiler = Lazy<std::shared_ptr<ModelCompiler>>;

  struct Entry {
    SegmentRecord record;
    /// Null until a run wants it.
    std::shared_ptr<const Segment> segment;
  };
  /// The segments that start at one place in the script.
  struct Site {
    /// Those of the engine that is being read. They come first, and stay.
    std::vector<Entry> saved;
    Recent<Entry> entries;
  };

  std::string keyOf(std::string_view what, int number) const;
  std::shared_ptr<const Segment> load(int position, const SegmentRecord& record,
                                      const SegmentCompilers& compilers,
                                      std::shared_ptr<const Compiler> source) const;
  [[noreturn]] void refuse(const Operands& operands) const;
  /// Needs the lock.
  Site& siteAt(int position) const;

  ModelRecord record_;
  const std::string key_, wideningAdvice_;
  const std::shared_ptr<Loader> loader_;
  const bool mayCompileAhead_;
  ModelOutline outline_;
  /// Null, and so without the model's own weights, if it cannot be needed.
  std::shared_ptr<const Compiler> compiler_;
  std::shared_ptr<const Segment> general_;

  /// Guards the rest, which only remembers what can be made again.
  mutable ForkSafeMutex mutex_;
  mutable std::map<int, Site> sites_;
  mutable std::map<SlotId, Content> constants_;
};

/// The code of one of a LoadedModel's segments.
inline const LoadedGraph& loadedGraphOf(const GraphCode& code) {
  return dynamic_cast<const LoadedGraph&>(code);
}

}  // namespace smalti::internal::engine
