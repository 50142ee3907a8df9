#pragma once

// A model as a flat list of instructions over numbered slots. Most have nothing but Computes.
//
//   y, ys = Loop(trips, "", x) { next = Add(carried, w); carry next; collect next }
//
//     0  Move               counter, go, carried <- zero, true, x
//     1  SequenceConstruct  collected
//     2  Test               counter, trips, go: else to 7
//     3  Compute            next <- carried, w
//     4  SequenceInsert     collected <- collected, next
//     5  Move               carried <- next
//     6  Repeat             counter: to 2
//     7  Join               ys <- collected
//
// A slot holds a tensor, a sequence of tensors, or nothing, which is what an empty optional is. A
// string is an Int64, its number in a StringTable, so operators that only move or compare elements
// need to know nothing about strings.

#include <deque>
#include <functional>
#include <unordered_map>

#include "importers/script/declaration.h"
#include "ops/library/common/graph_builder.h"

namespace smalti::internal::importers {

/// Numbers distinct strings. The empty string, with which operators pad, is 0.
class StringTable {
 public:
  /// Continues the numbering of `base`, which outlives it.
  explicit StringTable(const StringTable* base = nullptr);
  StringTable(const StringTable&) = delete;
  StringTable& operator=(const StringTable&) = delete;

  int64_t numberOf(std::string_view text);
  const std::string& operator[](int64_t number) const;
  /// Its own, without those of `base`.
  const std::deque<std::string>& texts() const { return texts_; }
  void clear();

 private:
  const StringTable* base_;
  std::deque<std::string> texts_;
  std::unordered_map<std::string_view, int64_t> numbers_;
};

/// Between strings and an Int64 tensor of their numbers.
ops::Tensor numberStrings(const ops::Integers& shape, std::span<const std::string> strings,
                          StringTable& table);
std::vector<std::string> stringsOf(const ops::Tensor& numbers, const StringTable& table);

using SlotId = int;
/// An omitted input, which reads as nothing, or an omitted output.
constexpr SlotId noSlot = -1;

/// Those without a comment have the inputs, outputs and attributes of their namesakes in ONNX.
enum class Opcode : uint8_t {
  Compute,  ///< A tensor operator: see Instruction::build
  Move,     ///< Each input to its output, all at once
  Jump,     ///< To `target`
  Branch,   ///< (condition): to `target` if it is false
  Test,     ///< (counter, limit, condition): to `target` unless the loop goes on
  Repeat,   ///< (counter): adds one, and goes to `target`

  OptionalHasElement,
  SequenceConstruct,  ///< Of any number of tensors
  SequenceInsert,
  SequenceErase,
  SequenceAt,      ///< With "broadcast", a tensor in place of the sequence is the result
  SequenceLength,  ///< Of the first input, which any other sequence among them must share
  Split,           ///< SplitToSequence
  Join,            ///< ConcatFromSequence; a second input is the result for no tensors

  StringConcat,
  StringSplit,
  StringNormalizer,
  RegexFullMatch,
  TfIdfVectorizer,  ///< A pool of strings has become "pool_int64s"
  Print,            ///< A Cast to strings
  Parse,            ///< A Cast from strings to the type of the second input
  Rank,             ///< Numbers that sort as the strings do

  ImageDecoder,
};

/// An attribute. One number or string is a list of one.
struct Parameter {
  ops::Integers integers;
  std::vector<double> reals;
  std::vector<std::string> texts;
};

struct Instruction {
  /// What the elements of the outputs depend on.
  enum class Flow : uint8_t {
    Data,
    Arithmetic,  ///< The inputs' elements, by an operator with which models compute shapes
    Conversion,  ///< The first input's elements, likewise; any other gives only a type
    Sizes,       ///< The inputs' shapes alone
    Chance,      ///< The random generator, which is the last input and output
  };

  Opcode opcode;
  std::vector<SlotId> inputs;
  std::vector<SlotId> outputs;
  /// The model's node, as messages spell it.
  std::string origin;
  int target = 0;
  /// The calls and subgraphs round that node, as the start of a message.
  std::string within;
  std::map<std::string, Parameter, std::less<>> parameters;

  /// Adds a Compute to a graph.
  std::function<ops::Arrays(ops::GraphBuilder&, const ops::Arrays&)> build;
  /// The inputs whose elements `build` must know, as constants or as expressions over symbols.
  std::vector<SlotId> known;
  Flow flow = Flow::Data;

  /// Empty lists if it is not there.
  const Parameter& operator[](std::string_view name) const;
  int64_t integer(std::string_view name, int64_t fallback = 0) const;
  std::string text(std::string_view name) const;
};

struct SlotInfo {
  /// For a constant, the entry of Script::constants that makes it wherever it is needed.
  int constant = -1;
  /// Whether a later instruction will need its elements, or what arithmetic makes of them.
  bool holdsSizes = false;
  /// The first instruction that writes it, and the last after which it may be read.
  int first = -1;
  int last = -1;

  bool isLiveAt(int position) const { return first < position && position <= last; }
};

struct Script {
  std::vector<Instruction> instructions;
  /// Computes that read only the outputs of earlier ones, in short chains: initializers at least.
  std::vector<Instruction> constants;
  std::vector<SlotInfo> slots;
  /// The slot of each of the model's outputs. That of an input is its position.
  std::vector<SlotId> outputs;
  StringTable strings;
  /// Whether one graph for each value of a few short inputs does all that the script does. Any
  /// other has loops, sequences, optionals or strings, or computes a shape or a condition from
  /// data.
  bool isOneGraph = false;
  /// Those inputs; for most models, none.
  std::vector<SlotId> inputsByValue;
  /// Keeps alive the nodes that `build` reads.
  std::shared_ptr<const void> owner;

  bool isConstant(SlotId slot) const { return slot != noSlot && slots[slot].constant >= 0; }
};

/// One Compute, which stands for the whole of a model that is one graph. It cannot be traced.
std::shared_ptr<const Script> scriptOfOneGraph();

/// `position`, which may count from the end, among `count` places in a sequence of `size`.
int64_t placeOf(int64_t position, int64_t size, int64_t count);

/// The sizes of the parts into which SplitToSequence cuts `extent`.
ops::Integers partsOf(int64_t extent, const std::optional<ops::Tensor>& split);

}  // namespace smalti::internal::importers
