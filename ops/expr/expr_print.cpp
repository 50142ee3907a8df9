#include <unordered_map>

#include "ops/expr/expr_walk.h"
#include "ops/support/error.h"

namespace smalti::internal::inline ops {
namespace {

/// An operator with its precedence, or a function, whose precedence is zero.
struct Spelling {
  const char* text;
  int precedence = 0;
};

Spelling spellingOf(Op op) {
  switch (op) {
    case Op::Or: return {" | ", 1};
    case Op::Xor: return {" ^ ", 1};
    case Op::And: return {" & ", 1};
    case Op::Less: return {" < ", 2};
    case Op::LessEqual: return {" <= ", 2};
    case Op::Equal: return {" == ", 2};
    case Op::Add: return {" + ", 3};
    case Op::Subtract: return {" - ", 3};
    case Op::Multiply: return {"*", 4};
    case Op::Divide:
    case Op::FloorDivide: return {"/", 4};
    case Op::Remainder:
    case Op::Modulo: return {"%", 4};
    case Op::CheckedIndex: return {"checked"};
    case Op::Minimum: return {"min"};
    case Op::Maximum: return {"max"};
    case Op::Power: return {"pow"};
    case Op::MultiplyAdd: return {"fma"};
    case Op::Not: return {"not"};
    case Op::ShiftLeft: return {"shl"};
    case Op::ShiftRight: return {"shr"};
    case Op::Select: return {"where"};
    case Op::Exact: return {"exact"};
    case Op::Negate: return {"neg"};
    case Op::Abs: return {"abs"};
    case Op::Floor: return {"floor"};
    case Op::Ceil: return {"ceil"};
    case Op::RoundEven: return {"round"};
    case Op::Sqrt: return {"sqrt"};
    case Op::Exp: return {"exp"};
    case Op::Exp2: return {"exp2"};
    case Op::Log: return {"log"};
    case Op::Sin: return {"sin"};
    case Op::Cos: return {"cos"};
    case Op::Tanh: return {"tanh"};
    case Op::Erf: return {"erf"};
    default: return {""};
  }
}

/// Long subexpressions that occur twice are named, so the text is linear in the expression.
class Printer {
 public:
  explicit Printer(const std::function<std::string(int)>& nameOfTensor)
      : nameOfTensor_(nameOfTensor) {}

  std::string print(const Expr& root) {
    std::unordered_map<Expr, int> uses;
    forEachNode(root, [&](const Expr& node) {
      for (const Expr& operand : node.operands()) ++uses[operand];
    });
    std::string definitions;
    int named = 0;
    forEachNode(root, [&](const Expr& node) {
      Text text{spell(node), spellingOf(node.op()).precedence};
      if (uses[node] > 1 && text.letters.size() > 24) {
        definitions += fmt::format("{}${} = {}", named == 0 ? " with " : ", ", named, text.letters);
        text = {fmt::format("${}", named++)};
      }
      texts_[node] = std::move(text);
    });
    return texts_[root].letters + definitions;
  }

 private:
  struct Text {
    std::string letters;
    int precedence = 0;
  };

  std::string join(std::span<const Expr> operands, Spelling between) {
    std::string text;
    for (const Expr& operand : operands) {
      const Text& part = texts_[operand];
      const bool first = text.empty();
      const bool loose = part.precedence != 0 && part.precedence < between.precedence + !first;
      text += fmt::format(fmt::runtime(loose ? "{}({})" : "{}{}"), first ? "" : between.text,
                          part.letters);
    }
    return text;
  }

  static std::string spellConstant(const Expr& node) {
    if (const auto real = node.real()) {
      return node.type() == ElementType::Float64 ? fmt::format("{}d", *real)
                                                 : fmt::format("{}f", static_cast<float>(*real));
    }
    if (node.type() == ElementType::Bool) return isTrue(node) ? "true" : "false";
    if (node.type() == ElementType::Index) return std::to_string(*node.integer());
    return fmt::format("{}:{}", *node.integer(), nameOf(node.type()));
  }

  std::string spell(const Expr& node) {
    const auto call = [&](std::string_view name) {
      return fmt::format("{}({})", name, join(node.operands(), {", "}));
    };
    switch (node.op()) {
      case Op::Constant: return spellConstant(node);
      case Op::Symbol: return node.name();
      case Op::Axis: return fmt::format("i{}", node.id());
      case Op::Variable:
        return node.indices().empty() ? fmt::format("v{}", node.id())
                                      : call(fmt::format("v{}", node.id()));
      case Op::Load:
        return fmt::format("{}[{}{}]",
                           nameOfTensor_ ? nameOfTensor_(node.id()) : fmt::format("%{}", node.id()),
                           join(node.indices(), {", "}),
                           isTrue(node.mask()) ? "" : " if " + texts_[node.mask()].letters);
      case Op::Cast: return call(nameOf(node.type()));
      case Op::Narrow: return call(nameOf(node.narrowType()));
      case Op::Bitcast: return call(fmt::format("bits_as_{}", nameOf(node.type())));
      default: {
        const Spelling spelling = spellingOf(node.op());
        return spelling.precedence == 0 ? call(spelling.text) : join(node.operands(), spelling);
      }
    }
  }

  const std::function<std::string(int)>& nameOfTensor_;
  std::unordered_map<Expr, Text> texts_;
};

}  // namespace

std::string toString(const Expr& expr, const std::function<std::string(int)>& nameOfTensor) {
  return expr.defined() ? Printer(nameOfTensor).print(expr) : "undefined";
}

std::string toString(const Exprs& shape) {
  return "[" + listed(shape, ",", [](const Expr& size) { return toString(size); }) + "]";
}

}  // namespace smalti::internal::inline ops
