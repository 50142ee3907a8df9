// Nothing that a node asks for is dropped, and an error names only the model's own node.

#include <gtest/gtest.h>

#include "importers/script/script.h"
#include "tests/importers/support.h"

namespace smalti::internal::importers {
namespace {

/// Of a model whose node makes y from x.
std::string refusalOf(std::string_view node, std::string_view functions = "") {
  return errorOf([&] {
    const OnnxModel model = OnnxModel::fromText(fmt::format(
        R"(<ir_version: 10, opset_import: ["": 27, "com.microsoft": 1, "local": 1]>
           g (float[1,2,4] x) => (float[] y)
           <int32[1] one = {{1}}, int32 two = {{2}}, int64[1] id = {{0}}, int64[1,4] ids = {{0,0,0,0}},
            float[2,2] c = {{1,1,1,1}}, int64[4] size = {{1,1,2,2}}, uint8 zero = {{0}}> {{ {} }} {})",
        node, functions));
    if (model.toScript()->isOneGraph) model.toGraph();
  });
}

TEST(Refusals, NameWhatIsNotObeyed) {
  const std::pair<const char*, const char*> cases[] = {
      {"y = com.microsoft.Gelu <approximate = 1> (x)",
       R"(unsupported: Gelu "y": attribute approximate is not supported)"},
      {"y = com.microsoft.QuickGelu <alhpa = 0> (x)",
       R"(unsupported: QuickGelu "y": attribute alhpa is not supported)"},
      {"y = com.microsoft.RotaryEmbedding <scale = 2.0> (x, id, c, c)",
       R"(unsupported: RotaryEmbedding "y": attribute scale is not supported)"},
      {R"(y = com.microsoft.GroupQueryAttention
          <num_heads = 1, kv_num_heads = 1, k_quant_type = "PER_TENSOR"> (x, x, x, , , one, two))",
       R"(unsupported: GroupQueryAttention "y": attribute k_quant_type is not supported)"},
      {R"(y = com.microsoft.GroupQueryAttention
          <num_heads = 1, kv_num_heads = 1, causal = 0> (x, x, x, , , one, two))",
       R"(unsupported: GroupQueryAttention "y": attribute causal is not supported)"},
      {R"(y = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1>
          (x, x, x, , , one, two, , , , , , , , c))",
       R"(invalid: GroupQueryAttention "y": q_norm_weight and k_norm_weight go together)"},
      {R"(y = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1>
          (x, x, x, , , one, two, , , , , c))",
       R"(invalid: GroupQueryAttention "y": head_sink has shape [2,2], but needs [1])"},
      {R"(b = Cast <to = 2> (c)  s = Constant <value_float = 1.0> ()
          y = com.microsoft.QGemm (b, s, zero, b, s, zero, , , zero))",
       R"(unsupported: QGemm "y": input y_zero_point is not supported)"},
      {R"(y = MaxPool <kernel_shape = [3], auto_pad = "VALID", pads = [1, 1]> (x))",
       R"(invalid: MaxPool "y": pads [1,1] contradict auto_pad)"},
      {R"(y, s = LinearAttention <update_rule = "linear", q_num_heads = 1, kv_num_heads = 1>
          (x, x, x, , x))",
       R"(invalid: LinearAttention "y": update_rule "linear" takes no decay)"},
      {R"(y = NegativeLogLikelihoodLoss <reduction = "total"> (x, ids))",
       R"(invalid: NegativeLogLikelihoodLoss "y": reduction cannot be "total")"},
      {"y = MeanVarianceNormalization (x)",
       R"(invalid: MeanVarianceNormalization "y": axis 3 is out of range for rank 3)"},
      {"y = AffineGrid (x, size)",
       R"(invalid: AffineGrid "y": theta has shape [1,2,4], but needs [1,2,3])"},
      {"y = RotaryEmbedding (x, c, c, ids)",
       R"(invalid: RotaryEmbedding "y": X [1,2,4] needs num_heads)"},
  };
  for (const auto& [node, expected] : cases) EXPECT_EQ(refusalOf(node), expected);
}

TEST(Refusals, IncludeAnAttributeThatAFunctionLacks) {
  const auto* function = R"(<domain: "local", opset_import: ["": 27]>
      Scale <by: float = 2.0> (p) => (q) { c = Constant <value_float: float = @by> ()  q = Mul(p, c) })";
  EXPECT_EQ(refusalOf("y = local.Scale <by = 5.0> (x)", function), "no error");
  EXPECT_EQ(refusalOf("y = local.Scale <buy = 5.0> (x)", function),
            R"(invalid: Scale "y": the function has no attribute buy)");
}

}  // namespace
}  // namespace smalti::internal::importers
