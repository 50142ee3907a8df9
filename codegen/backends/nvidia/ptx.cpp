#include "codegen/backends/nvidia/ptx.h"

#include "codegen/backends/gpu/vendor.h"
#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

using ir::Type;
using ir::Value;
using ir::Values;

char constraintOf(Type type, const ir::Module& module) {
  if (type == module.pointer() || type == module.pointer(globalSpace)) return 'l';
  if (type.isFloat()) return type.bits() == 64 ? 'd' : 'f';
  return type.bits() == 1 ? 'b' : type.bits() == 16 ? 'h' : type.bits() == 32 ? 'r' : 'l';
}

}  // namespace

std::string registerList(size_t first, size_t count) {
  std::string text;
  for (size_t next = 0; next < count; ++next) {
    text += fmt::format("{}${}", next == 0 ? "" : ", ", first + next);
  }
  return "{" + text + "}";
}

Values Ptx::issue(const std::string& text, const Values& operands, Value predicate,
                  const ir::Types& outputs, const Values& tied) {
  const ir::Module& module = f_.module();
  Values arguments = operands;
  std::string guard;
  if (predicate.defined() && predicate.integer().value_or(0) == 0) {
    guard = fmt::format("@${} ", outputs.size() + operands.size());
    arguments.push_back(predicate);
  }
  std::string constraints;
  for (const Type type : outputs) constraints += fmt::format("={},", constraintOf(type, module));
  for (const Value value : arguments) {
    constraints += fmt::format("{},", constraintOf(value.type(), module));
  }
  for (size_t position = 0; position < tied.size(); ++position) {
    constraints += fmt::format("{},", position);
  }
  arguments.insert(arguments.end(), tied.begin(), tied.end());
  const Type result = outputs.empty()       ? module.voidType()
                      : outputs.size() == 1 ? outputs[0]
                                            : module.structure(outputs);
  const Value call = f_.assembly(result, text.empty() ? "" : guard + text + ";",
                                 constraints + "~{memory}", arguments, {true, true});
  Values results;
  for (int position = 0; position < outputs.size(); ++position) {
    results.push_back(outputs.size() == 1 ? call : f_.extract(call, position));
  }
  return results;
}

Value Ptx::roundToTensorFloat(Value value) {
  const ir::Module& module = f_.module();
  return f_.assembly(module.integer(32), "cvt.rna.tf32.f32 $0, $1;", "=r,f",
                     {f_.bitcast(value, module.real(ElementType::Float32))});
}

void Ptx::syncWarp() { issue("bar.warp.sync -1"); }
void Ptx::barrier(Value id, int threads) { issue(fmt::format("bar.sync $0, {}", threads), {id}); }

void Ptx::waitForPredecessor() { issue("griddepcontrol.wait"); }

void Ptx::arriveExpecting(Value barrier, int64_t bytes, Value predicate) {
  issue(fmt::format("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {}", bytes), {barrier},
        predicate);
}

void Ptx::waitForPhase(Value barrier, Value parity, bool acrossCluster) {
  const std::string text = fmt::format("mbarrier.try_wait.parity{}.shared::cta.b64 $0, [$1], $2",
                                       acrossCluster ? ".acquire.cluster" : "");
  f_.loopWhile(
      [&] { return f_.bitNot(issue(text, {barrier, parity}, {}, {f_.module().boolean()})[0]); },
      [] {});
}

Value Ptx::addressInBlock(Value address, Value rank) {
  return f_.assembly(address.type(), "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r",
                     {address, rank});
}

}  // namespace smalti::internal::codegen
