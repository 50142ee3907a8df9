#include "engine/compiler/tuning/output_checker.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "engine/compiler/service/outline_kernel.h"
#include "ops/expr/float8.h"
#include "ops/reference/interpreter.h"
#include "ops/support/error.h"
#include "ops/support/parallel.h"
#include "ops/types/native_type.h"

namespace smalti::internal::engine {
namespace {

/// Relative to an element's size plus the typical size of those near it.
double toleranceOf(ElementType type) {
  switch (type) {
    case ElementType::BFloat16: return 6e-2;
    case ElementType::Float16: return 1e-2;
    default: return 1e-3;
  }
}

/// Bytes may be float8 codes, which an MMA unit sums with few more digits than a Float16 has.
double toleranceOfOperands(ElementType type) {
  return toleranceOf(type == ElementType::UInt8 ? ElementType::Float16 : type);
}

Quantised quantisationOf(const codegen::Kernel& kernel, int buffer) {
  for (const codegen::Stage& stage : kernel.stages) {
    for (const auto& [stored, offset, value] : stage.outputs) {
      if (stored != buffer || !isInteger(value.type()) || bytesOf(value.type()) != 1) continue;
      if (realOfCode(value).defined()) return Quantised::ToFloat8;
      if (value.op() == Op::Cast && isFloat(value.operand(0).type())) return Quantised::ToIntegers;
    }
  }
  return Quantised::No;
}

/// The distance from a quantised number to its farther neighbour.
double stepAt(double value, Quantised quantised) {
  if (quantised == Quantised::ToFloat8) return std::max(std::abs(value) / 8, 0x1p-9);
  return quantised == Quantised::ToIntegers ? 1 : 0;
}

/// Every value of a 16-bit float, by its bits: outputs can have a hundred million elements.
std::vector<float> tableOf(ElementType type) {
  const Tensor all(type, {1 << 16});
  std::iota(all.as<uint16_t>().begin(), all.as<uint16_t>().end(), 0);
  std::vector<float> table;
  for (int64_t bits = 0; bits < 1 << 16; ++bits)
    table.push_back(static_cast<float>(all.realAt(bits)));
  return table;
}

void widen(const Tensor& tensor, int64_t begin, std::span<double> values, Quantised quantised) {
  static const std::vector<float> halves = tableOf(ElementType::Float16);
  static const std::vector<float> brainFloats = tableOf(ElementType::BFloat16);
  if (quantised == Quantised::ToFloat8) {
    static const Tensor numbers =
        tabulate(ElementType::Float32, {axis(0, 256)},
                 decodeFloat8(cast(axis(0, 256), ElementType::UInt8)), {});
    const uint8_t* codes = tensor.as<uint8_t>().data() + begin;
    for (size_t i = 0; i < values.size(); ++i) values[i] = numbers.as<float>()[codes[i]];
  } else if (bytesOf(tensor.type()) == 2) {
    const float* table = (tensor.type() == ElementType::Float16 ? halves : brainFloats).data();
    const uint16_t* bits = tensor.as<uint16_t>().data() + begin;
    for (size_t i = 0; i < values.size(); ++i) values[i] = table[bits[i]];
  } else {
    withNativeType(tensor.type(), [&]<class T>(T) {
      const T* elements = tensor.as<T>().data() + begin;
      for (size_t i = 0; i < values.size(); ++i) values[i] = convert<double>(elements[i]);
    });
  }
}

/// The first position in [begin, end) at which they differ, or `end`.
int64_t firstMismatch(const Tensor& actual, const Tensor& expected, int64_t begin, int64_t end,
                      double tolerance, Quantised quantised) {
  const int64_t size = bytesOf(actual.type());
  const std::byte* first = actual.data() + begin * size;
  const std::byte* wantedBytes = expected.data() + begin * size;
  if (std::memcmp(first, wantedBytes, (end - begin) * size) == 0) return end;
  if (!isFloat(actual.type()) && quantised == Quantised::No) {
    const std::byte* last = actual.data() + end * size;
    return begin + (std::mismatch(first, last, wantedBytes).first - first) / size;
  }
  std::vector<double> got(end - begin), wanted(end - begin);
  widen(actual, begin, got, quantised);
  widen(expected, begin, wanted, quantised);
  double squares = 0;
  for (const double value : wanted) squares += std::isfinite(value) ? value * value : 0;
  const double typical = std::sqrt(squares / static_cast<double>(wanted.size()));
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i]))) continue;
    const double allowed =
        tolerance * (std::abs(wanted[i]) + typical) + stepAt(wanted[i], quantised);
    if (!std::isfinite(wanted[i]) || !(std::abs(got[i] - wanted[i]) <= allowed)) return begin + i;
  }
  return end;
}

}  // namespace

std::string findMismatch(const Tensor& actual, const Tensor& expected, ElementType operandType,
                         Quantised quantised) {
  constexpr int64_t piece = 8192;
  const double tolerance =
      quantised == Quantised::ToIntegers
          ? 0
          : std::max(toleranceOfOperands(operandType), toleranceOf(actual.type()));
  const int64_t elements = actual.elements();
  std::vector<int64_t> found((elements + piece - 1) / piece);
  parallelFor(found.size(), [&](size_t i) {
    const int64_t end = std::min<int64_t>((i + 1) * piece, elements);
    const int64_t position = firstMismatch(actual, expected, i * piece, end, tolerance, quantised);
    found[i] = position < end ? position : elements;
  });
  const auto first = std::ranges::min_element(found);
  if (first == found.end() || *first == elements) return {};
  return fmt::format("element {} of {} is {:.6g}, not {:.6g}", *first, elements,
                     actual.realAt(*first), expected.realAt(*first));
}

OutputChecker::OutputChecker(const Workbench& bench, const codegen::Kernel& kernel, size_t step)
    : bench_(bench), step_(step) {
  const Device& device = bench.device;
  const codegen::Stage& stage = kernel.mainStage();
  const bool isTensorFloat = device.target().tensorFloat32 &&
                             stage.operandType == ElementType::Float32 && !stage.numerics.wide &&
                             multiplies(stage);
  operandType_ =
      isTensorFloat ? ElementType::Float16 : stage.operandType;  // Which has as many bits
  bench.queue.finish();
  for (int i = 0; i < std::ssize(kernel.buffers()); ++i) {
    const codegen::Buffer& buffer = kernel.buffers()[i];
    if (!kernel.stores(i) || buffer.onChip) continue;
    const int64_t elements = evaluate(buffer.elements, bench.plan.symbols);
    const int64_t bytes = elements * bytesOf(buffer.type);
    const Watched& output = outputs_.emplace_back(
        Watched{bench.addresses[buffer.value], device.allocate(bytes, MemoryKind::Device),
                device.allocate(bytes, MemoryKind::Device), Tensor(buffer.type, {elements}),
                Tensor(buffer.type, {elements}), quantisationOf(kernel, i)});
    device.copy(output.original.get(), output.address, bytes);
    std::fill_n(output.actual.data(), bytes, std::byte{0xFF});  // NaN in every float type
    device.copy(output.poison.get(), output.actual.data(), bytes);
  }
  runPoisoned(bench.launches[step], &Watched::expected);
}

void OutputChecker::runPoisoned(const Launch& launch, Tensor Watched::* destination) const {
  for (const Watched& output : outputs_) {
    bench_.queue.copy(output.address, output.poison.get(), output.actual.bytes());
  }
  bench_.run(launch);
  for (const Watched& output : outputs_) {
    bench_.device.copy((output.*destination).data(), output.address, output.actual.bytes());
  }
}

std::string OutputChecker::check(const Launch& launch) const {
  runPoisoned(launch, &Watched::actual);
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const std::string mismatch =
        findMismatch(outputs_[i].actual, outputs_[i].expected, operandType_, outputs_[i].quantised);
    if (!mismatch.empty()) return fmt::format("in output {}, {}", i, mismatch);
  }
  return {};
}

void OutputChecker::restore() const {
  for (const Watched& output : outputs_) {
    bench_.queue.copy(output.address, output.original.get(), output.actual.bytes());
  }
  bench_.run(bench_.launches[step_]);
}

}  // namespace smalti::internal::engine
