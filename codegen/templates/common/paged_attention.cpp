#include "codegen/templates/common/paged_attention.h"

#include "codegen/templates/common/decode_attention.h"

namespace smalti::internal::codegen {

Expr lastKeyOf(const Attention& attention) {
  if (!attention.ranges) return {};
  const Expr& end = attention.ranges->end;
  if (end.op() != Op::Cast || end.operand(0).type() != ElementType::Index) return {};
  return end.operand(0) - 1;
}

std::optional<PagedKeys> asPaged(const Attention& attention) {
  const Expr last = lastKeyOf(attention);
  if (!isDecodeAttention(attention) || !last.defined() || attention.batch.empty())
    return std::nullopt;
  PagedKeys paged{.token = attention.batch[0],
                  .sequence = integerConstant(ElementType::Int32, 0),
                  .position = last};
  // A key after the position stands for the one at it.
  const Exprs operands = mapped(Exprs{attention.keys, attention.values}, [&](const Expr& it) {
    return substitute(it, {minimum(attention.key, paged.position)}, {attention.key});
  });
  for (const Expr& read : nodesOf(operands, Op::Load)) {
    if (collect(read, Op::Axis) == Exprs{paged.token}) paged.sequence = read;
  }
  if (collect(paged.position, Op::Axis) != Exprs{paged.token}) return std::nullopt;
  const Expr any = variable(0, paged.sequence.type());
  for (const Expr& operand : operands) {
    if (contains(substitute(operand, {paged.sequence}, {any}), paged.token)) return std::nullopt;
  }
  return paged;
}

Exprs headAxesOf(const Attention& attention, const PagedKeys& paged) {
  Exprs heads = taskAxesOf(attention);
  std::erase(heads, paged.token);
  return heads;
}

Stage withQueries(Stage stage, const Expr& query, const std::function<Expr(const Expr&)>& ofRow) {
  auto& it = std::get<Attention>(stage.anchor);
  it.batch = {};
  it.query = query;
  for (Expr* body : {&it.queries, &it.score, &it.hidden}) *body = ofRow(*body);
  stage.axes = {query, it.feature};
  for (Output& output : stage.outputs)
    output = {output.buffer, ofRow(output.offset), ofRow(output.value)};
  return stage;
}

}  // namespace smalti::internal::codegen
