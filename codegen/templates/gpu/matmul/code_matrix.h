#pragma once

// Quantised weights, packed so that each thread's words unpack straight into its part of an MMA's
// left operand. The packing depends on no tiling. For each step of 128 along K, and each group of
// 64 features, it has
//
//   codes     [chunk of 64 along K][feature][thread of the feature's row][word]
//   scales    [feature][block]
//   zeros     [feature][block], unless they are all the same
//
// So any number of neighbouring groups is one run of memory, which one pipeline fetches. Neighbours
// along K lie in the two halves of a word: with 4 bits, codes 0 2 4 6 and then 1 3 5 7.

#include <array>

#include "codegen/target/mma_instruction.h"
#include "codegen/templates/common/access.h"
#include "codegen/templates/common/quantised.h"
#include "codegen/templates/common/templates.h"
#include "codegen/tile/packed_codes.h"

namespace smalti::internal::codegen {

class CodeMatrix {
 public:
  static constexpr int64_t stepK = 128, chunkK = 64;
  static constexpr int64_t groupFeatures = 64;

  /// A GEMV needs one scale for all of a word's codes. If the MMA's words span several blocks, or
  /// there is no such MMA, a row has one thread.
  enum class Reader : uint8_t { Mma, Gemv };

  /// `weights` are over the N and K of the problem's Contract.
  CodeMatrix(const Problem& problem, const Expr& weights, Reader reader = Reader::Mma);

  /// A thread holds two rows that lie eight apart. Features are shuffled, so that those are
  /// neighbours; this is the feature at a place.
  static Expr featureAt(const Expr& place);

  Expr places() const;
  /// Gives the buffer.
  int pack(Builder& b) const;

  /// Of the pipeline's tile, for so many features.
  int64_t stageBytes(int64_t features) const;
  /// Packs the weights, and declares a pipeline of the features from `firstPlace` along `f`. At
  /// each `step` it gives the tile at `position` in the sum.
  Expr pipeline(Builder& b, const Expr& firstPlace, const Expr& f, const Expr& step,
                const Expr& position, int stages) const;
  /// The weight in that pipeline's `tile`, at `k` within one of its chunks.
  Expr weightIn(const Expr& tile, const Expr& f, int64_t chunk, const Expr& k) const;

  /// The codes of a feature's words, in turn, have positions. These convert those to K and back.
  Expr kAt(const Expr& position) const;
  Expr positionOf(const Expr& k) const;
  /// A feature's `word`th, and the words with its zero point and its scale, each from `at` its
  /// offset in the buffer. A constant stands for itself.
  std::array<Expr, 3> wordsAt(const Expr& place, const Expr& word,
                              const std::function<Expr(const Expr&)>& at) const;
  /// The first weight in those.
  PackedWeight firstIn(const Expr& place, const Expr& word, std::span<const Expr> words) const;

 private:
  /// The scales or the zero points.
  struct Table {
    Expr entry;
    ElementType type;
    int64_t first;  ///< Among a group's words
    int64_t words;  ///< None for a constant
  };

  Table tableOf(const Expr& entry, bool isNarrow, int64_t first) const;
  int64_t groupWords() const { return zeros_.first + zeros_.words; }
  int64_t wordsOfThread() const { return chunkK / layout_.threads / weights_.perWord(); }
  /// Among a group's entries in a table, for `k` within a step.
  Expr entryAt(const Expr& place, const Expr& k) const;
  static Expr wordOf(const Table& table, const Expr& entry);
  static Expr valueIn(const Table& table, const Expr& word, const Expr& entry);
  Expr packedWord(const Expr& step, const Expr& group, const Expr& word) const;

  const Stage& stage_;
  const Contract& contract_;
  Quantised weights_;
  AccumulatorLayout layout_;
  int64_t blocks_;  ///< In a step
  Table scales_, zeros_;
};

}  // namespace smalti::internal::codegen
