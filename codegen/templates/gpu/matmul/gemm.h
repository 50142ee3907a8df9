#pragma once

// GEMMs and convolutions on a GPU are one template: a convolution is a matmul whose
// rows are output pixels and whose depth is run through once for each tap of the filter.

#include "codegen/templates/common/templates.h"
#include "codegen/templates/gpu/common/operand.h"

namespace smalti::internal::codegen {

/// A further matmul of the same left operand, whose result the same epilogue reads.
struct Twin {
  Expr right, bias;
  Expr result;  ///< A Variable
};

/// Partial sums over the rows of each image, of functions of an output: see column_sums.h.
struct ColumnSums {
  size_t source;  ///< Among the outputs
  Expr element;   ///< A Variable for its value, as it is stored
  Expr image, column, piece;
  /// Their offsets are over those three axes, and their values are the terms.
  std::vector<Output> outputs;
};

struct Gemm : Contract {
  /// Further axes of the sum, outside `depth`.
  Exprs taps;
  std::vector<Output> outputs;
  /// For a convolution that TMA can unfold: its input and its windows.
  std::optional<View> image;
  std::vector<Window> windows;
  Expr firstChannel;  ///< Of the image, where K starts; over `batch`
  std::vector<Twin> twins;
  /// Sums over K, for each row, of functions of the left operand alone: the statistics of a norm.
  std::vector<Reductions::Step> rowSums;
  std::vector<Output> rowOutputs;  ///< Of those alone
  std::optional<ColumnSums> columnSums;
  /// With a halo, each line of output pixels has this many more rows, whose results are dropped.
  /// One tile of the image, as many rows longer, then serves all the taps along the line.
  int64_t halo = 0;
  /// Whether a group's sum also runs over channels of other groups, with weights of zero.
  bool overrunsGroups = false;
  Split split = Split::None;
  /// Whether the left operand's tiles have M along their rows, as they lie in memory.
  bool leftAlongM = false;
  /// How many of the first axes of `batch` are the stage's rows, which share the weights.
  int64_t outerRows = 0;

  /// The successive steps that share a tile of the left operand.
  int64_t slides() const { return halo > 0 ? lengthOf(taps.back()) : 1; }
};

/// The stages that the GEMM and the GEMV both take: a norm's, and one or two matmuls.
struct MatmulStages {
  const Stage* reductions = nullptr;
  /// The first Contract, with the outputs of all of them that have memory.
  Stage stage;
  std::vector<Twin> twins;
};

/// The stages as that, if they are Contracts of one left operand, perhaps after Reductions. The
/// second Contract may read the first one's outputs where they are stored.
std::variant<Refusal, MatmulStages> matmulStagesOf(const Kernel& kernel);

/// A GEMM by weights, as the rows and columns of its stage.
struct Dense {
  Exprs rows;
  Exprs columns;
  double depth;
};

/// Whether a stage is a GEMM whose 4- or 8-bit weights stay as codes.
bool hasPackedWeights(const Stage& stage);

/// Nothing for any other stage, for such a one, or for one that runs as a GEMV.
std::optional<Dense> asDense(const Stage& stage);

/// If so, whether TMA can fetch its patches does not depend on the sizes of a run.
bool hasFixedWindows(const Conv& conv);

/// For a stage whose anchor is a Contract or a Conv.
Gemm gemmOf(const Problem& problem);
/// That, and the other ways to compute the stage that may be faster.
std::vector<Gemm> formsOf(const Problem& problem);

/// Of each matrix whose left operand is read along M. Fewer would leave much of a tile empty.
constexpr int64_t fewestRowsAlongM = 48;

/// For a Contract whose left operand is contiguous along M, as the planes of an NCHW image are, if
/// the target can multiply it so. Each plane is then a matrix of the batch.
std::optional<Gemm> withLeftAlongM(const Problem& problem, Gemm gemm);

/// Computes `sums` again, channel by channel, where they are NaN: with Gemm::overrunsGroups, that
/// may be another group's infinity times zero. `point` places them.
void repairGroups(Builder& b, const Stage& stage, const Gemm& gemm, const Point& point,
                  const Expr& sums);

/// How a matmul's left operand reaches the MMA unit.
enum class Feed : uint8_t {
  Copied,
  Scaled,    ///< One load in it is copied, and the rest is computed in registers
  Computed,  ///< The consumer fills the stages; this also covers a right operand that is computed
};

Feed feedOf(const Stage& stage, const Gemm& gemm);

/// Whether threads gather that operand, since TMA cannot fetch it.
bool gathersLeft(const Stage& stage, const Gemm& gemm);
bool gathersRight(const Stage& stage, const Gemm& gemm);

/// Whether the right operand is copied with K along the rows of a tile.
bool isRightAlongK(const Stage& stage, const Gemm& gemm);

/// The depth of one step. It depends on no run-time size, since weights are packed by it.
int64_t tileKOf(const Problem& problem, const Gemm& gemm);

/// Whether its products are split, and its right operand is not packed as pieces.
bool splitsRightTiles(const Stage& stage, const Gemm& gemm);

/// Whether its operands are float8 codes, rather than integers or wider floats.
inline bool multipliesFloat8(const Stage& stage) {
  return bytesOf(stage.operandType) == 1 && isFloat(stage.result.type());
}

/// Whether each step's sums leave the tensor cores, which doubles a tile's registers. Some cut
/// a running sum of float8 matmuls to about 14 bits, which loses 1.5% of 1,024 positive terms.
bool promotesSums(const Problem& problem, const Gemm& gemm);

/// `forms` are ways to compute the same stage, the plainest first.
Candidates gemmCandidates(const Problem& problem, const std::vector<Gemm>& forms);

/// Why a GEMV cannot compute a matmul by weights, whatever its sizes, if it cannot.
std::optional<Refusal> refuseGemv(const Stage& stage, const Gemm& gemm);
/// They are right for any M, and fetch the weights again for every few rows.
Candidates gemvCandidates(const Problem& problem, const Gemm& gemm);
/// Puts a GEMV before the `others` if M is dynamic, and is one at these sizes.
Candidates withGemvForOneRow(const Problem& problem, const Gemm& gemm, Candidates others);

/// Two warpgroups take 128 each.
constexpr int64_t sparseTileColumns = 256;
/// For a stage whose weights are sparse, and whether to prefer them.
Candidates sparseCandidates(const Problem& problem, const Gemm& gemm);
bool isSparseFaster(const Problem& problem, const Gemm& gemm);

}  // namespace smalti::internal::codegen
