#include "codegen/backends/nvidia/ptx.h"

#include <algorithm>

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

ir::Types typesOf(const Values& values) {
  ir::Types types;
  for (const Value value : values) types.push_back(value.type());
  return types;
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

Value Ptx::elect() { return issue("elect.sync _|$0, -1", {}, {}, {f_.module().boolean()})[0]; }
void Ptx::syncWarp() { issue("bar.warp.sync -1"); }
void Ptx::barrier(Value id, int threads) { issue(fmt::format("bar.sync $0, {}", threads), {id}); }

Value Ptx::packIntegers(ElementType type, Value low, Value high, Value above) {
  // The assembler makes one instruction of these three.
  const auto rounded = [&](Value real) {
    return issue("cvt.rni.s32.f32 $0, $1", {real}, {}, {above.type()})[0];
  };
  return issue(fmt::format("cvt.pack.sat.{}8.s32.b32 $0, $1, $2, $3", isSigned(type) ? 's' : 'u'),
               {rounded(high), rounded(low), above}, {}, {above.type()})[0];
}

Value Ptx::packFloat8(Value low, Value high) {
  return issue("cvt.rn.satfinite.e4m3x2.f32 $0, $1, $2", {high, low}, {},
               {f_.module().integer(16)})[0];
}

void Ptx::waitForPredecessor() { issue("griddepcontrol.wait"); }

void Ptx::setRegisterCount(int registers, bool increase) {
  issue(fmt::format("setmaxnreg.{}.sync.aligned.u32 {}", increase ? "inc" : "dec", registers));
}

void Ptx::initialiseBarrier(Value barrier, int arrivals) {
  issue(fmt::format("mbarrier.init.shared::cta.b64 [$0], {}", arrivals), {barrier});
}

void Ptx::publishBarriers() { issue("fence.mbarrier_init.release.cluster"); }

void Ptx::arrive(Value barrier, Value predicate) {
  issue("mbarrier.arrive.shared::cta.b64 _, [$0]", {barrier}, predicate);
}

void Ptx::arriveInCluster(Value remoteBarrier, Value predicate) {
  issue("mbarrier.arrive.shared::cluster.b64 _, [$0]", {remoteBarrier}, predicate);
}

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

void Ptx::arriveAtClusterBarrier() { issue("barrier.cluster.arrive.relaxed.aligned"); }
void Ptx::waitAtClusterBarrier() { issue("barrier.cluster.wait.aligned"); }

Value Ptx::addressInBlock(Value address, Value rank) {
  return f_.assembly(address.type(), "mapa.shared::cluster.u32 $0, $1, $2;", "=r,r,r",
                     {address, rank});
}

void Ptx::sendToBlock(Value remoteAddress, const Values& words, Value remoteBarrier,
                      Value predicate) {
  Values operands = {remoteAddress};
  for (const Value value : words) operands.push_back(f_.bitcast(value, remoteAddress.type()));
  operands.push_back(remoteBarrier);
  issue(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [$0], {$1, $2, $3, $4}, "
      "[$5]",
      operands, predicate);
}

void Ptx::prefetchTensorMap(Value map) { issue("prefetch.tensormap [$0]", {map}); }

void Ptx::prefetchTensor(Value map, const Values& coordinates) {
  Values operands = {map};
  for (const Value value : coordinates)
    operands.push_back(f_.convert(value, f_.module().integer(32)));
  issue(fmt::format("cp.async.bulk.prefetch.tensor.{}d.L2.global [$0, {}]", coordinates.size(),
                    registerList(1, coordinates.size())),
        operands);
}

void Ptx::copyTensor(Value destination, Value map, const Values& coordinates, const Values& offsets,
                     Value barrier, int blocks) {
  const Type half = f_.module().integer(16);
  std::string text = fmt::format(
      "cp.async.bulk.tensor.{}d.shared::cluster.global{}.mbarrier::complete_tx::bytes{} "
      "[$0], [$1, {}], [${}]",
      coordinates.size(), offsets.empty() ? "" : ".im2col", blocks ? ".multicast::cluster" : "",
      registerList(2, coordinates.size()), 2 + coordinates.size());
  Values operands = {destination, map};
  for (const Value value : coordinates) operands.push_back(f_.convert(value, barrier.type()));
  operands.push_back(barrier);
  if (!offsets.empty()) text += ", " + registerList(operands.size(), offsets.size());
  for (const Value value : offsets) operands.push_back(f_.convert(value, half));
  if (blocks != 0) {
    text += fmt::format(", ${}", operands.size());
    operands.push_back(ir::constant(half, blocks));
  }
  issue(text, operands);
}

void Ptx::fenceMatrixRegisters() { issue("wgmma.fence.sync.aligned"); }
void Ptx::commitMatrixGroup() { issue("wgmma.commit_group.sync.aligned"); }

void Ptx::waitForMatrixGroups(int pending) {
  issue(fmt::format("wgmma.wait_group.sync.aligned {}", pending));
}

Values Ptx::multiplyMatrices(ElementType leftType, ElementType rightType, const Values& sums,
                             const Values& left, Value right, Value accumulate, bool transposeRight,
                             const Sparsity& sparsity) {
  const size_t count = sums.size();
  const bool inRegisters = left.size() > 1;
  const bool isFloat = sums[0].type().isFloat(), transposes = bytesOf(rightType) == 2;
  const auto nameOf = [&](ElementType type) {
    if (type == ElementType::Float32) return "tf32";
    if (transposes) return type == ElementType::Float16 ? "f16" : "bf16";
    return isFloat ? "e4m3" : isSigned(type) ? "s8" : "u8";
  };
  const bool sparse = sparsity.selections.defined();
  const size_t next = count + left.size();
  std::string text =
      fmt::format("wgmma.mma_async{}.sync.aligned.m64n{}k{}.{}32.{}.{} {}, {}, ${}, {}${}",
                  sparse ? ".sp" : "", count * 2, (sparse ? 64 : 32) / bytesOf(rightType),
                  isFloat ? 'f' : 's', nameOf(leftType), nameOf(rightType), registerList(0, count),
                  inRegisters ? registerList(count, left.size()) : fmt::format("${}", count), next,
                  sparse ? fmt::format("${}, {}, ", next + 2, sparsity.pair) : "", next + 1);
  if (isFloat) text += ", 1, 1";
  SMALTI_CHECK(transposes || !(inRegisters || transposeRight));
  if (transposes) text += fmt::format(", {}{}", inRegisters ? "" : "0, ", transposeRight ? 1 : 0);
  Values operands = left;
  operands.insert(operands.end(), {right, accumulate});
  if (sparse) operands.push_back(sparsity.selections);
  return issue(text, operands, {}, typesOf(sums), sums);
}

Values Ptx::pin(const Values& values) { return issue("", {}, {}, typesOf(values), values); }

}  // namespace smalti::internal::codegen
