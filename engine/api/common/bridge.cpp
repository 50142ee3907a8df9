#include "engine/api/common/bridge.h"

#include <algorithm>

#include "ops/support/log.h"

namespace smalti::detail {
namespace {

ErrorKind toPublic(ops::ErrorKind kind) {
  switch (kind) {
    case ops::ErrorKind::InvalidInput: return ErrorKind::InvalidInput;
    case ops::ErrorKind::Unsupported: return ErrorKind::Unsupported;
    case ops::ErrorKind::Internal: break;
  }
  return ErrorKind::Internal;
}

/// The engine's types, in the order of the API's.
constexpr ops::ElementType engineTypes[] = {
    ops::ElementType::Bool,    ops::ElementType::Int8,     ops::ElementType::Int16,
    ops::ElementType::Int32,   ops::ElementType::Int64,    ops::ElementType::UInt8,
    ops::ElementType::UInt16,  ops::ElementType::UInt32,   ops::ElementType::UInt64,
    ops::ElementType::Float16, ops::ElementType::BFloat16, ops::ElementType::Float32,
    ops::ElementType::Float64};

Dimension dimensionOf(const ops::Expr& size) {
  if (size.integer()) return {*size.integer()};
  const ops::Bounds bounds = size.bounds();
  return {{std::max<int64_t>(bounds.low, 0),
           bounds.high >= ops::Bounds::unbounded ? Range::unlimited : bounds.high},
          size.op() == ops::Op::Symbol ? size.name() : ops::toString(size)};
}

ops::ElementType operandTypeOf(Precision precision) {
  switch (precision) {
    case Precision::Float16: return ops::ElementType::Float16;
    case Precision::BFloat16: return ops::ElementType::BFloat16;
    default: return ops::ElementType::Float32;  // tf32 is a property of the target
  }
}

}  // namespace

void rethrowPublicly(const std::filesystem::path& file) {
  const auto inFile = [&](const std::string& message) {
    return message.find(file.string()) != std::string::npos ? message
                                                            : file.string() + ": " + message;
  };
  try {
    throw;
  } catch (const Error&) {
    throw;
  } catch (const ops::Error& error) {
    throw Error(toPublic(error.kind()), inFile(error.what()));
  } catch (const engine::Stopped& stop) {
    throw Error(ErrorKind::Stopped, stop.what());
  } catch (const std::bad_alloc&) {
    throw Error(ErrorKind::Internal, inFile("out of memory"));
  } catch (const std::exception& error) {
    throw Error(ErrorKind::Internal, inFile(error.what()));
  }
}

ElementType toPublic(ops::ElementType type) {
  const auto* found = std::find(std::begin(engineTypes), std::end(engineTypes), type);
  SMALTI_CHECK(found != std::end(engineTypes));
  return static_cast<ElementType>(found - engineTypes);
}

ops::ElementType toEngine(ElementType type) {
  if (type == ElementType::String)
    throw Error(ErrorKind::InvalidInput, "strings are given, where numbers are needed");
  const auto position = static_cast<size_t>(type);
  if (position >= std::size(engineTypes)) {
    throw Error(ErrorKind::InvalidInput, fmt::format("there is no element type {}", position));
  }
  return engineTypes[position];
}

std::vector<Port> toPublic(const std::vector<importers::Declaration>& declarations) {
  std::vector<Port> ports;
  for (const importers::Declaration& declared : declarations) {
    if (declared.isGenerator()) continue;
    Port& port =
        ports.emplace_back(Port{declared.name,
                                declared.text ? ElementType::String : toPublic(declared.type),
                                {},
                                declared.sequence,
                                declared.optional,
                                declared.ranked || !declared.shape.empty()});
    for (const ops::Expr& size : declared.shape) port.shape.push_back(dimensionOf(size));
  }
  return ports;
}

std::shared_ptr<const engine::Device> deviceOf(const Options& options) {
  const bool rounds = options.precision == Precision::TensorFloat32;
  auto device = engine::openDevice(options.device, options.threads, rounds);
  if (rounds && !device->target().isGpu()) {
    ops::unsupported("precision tf32 needs a GPU; the CPU computes in the model's own types");
  }
  return device;
}

engine::Setup setupOf(const Options& options, std::shared_ptr<const engine::Device> device) {
  return {limitsOf(options), settingsOf(options), std::move(device),
          options.precision == Precision::TensorFloat32, options.state};
}

engine::Setup checkedSetupOf(const Options& options) try {
  limitsOf(options);  // Before a driver is started
  engine::Setup setup = setupOf(options, deviceOf(options));
  engine::checkSettings(setup.settings, setup.device->target());
  return setup;
} catch (...) {
  rethrowPublicly();  // So that no file is named: it is not at fault
}

void honourSavedPrecision(engine::Setup& setup, const Options& options) {
  if (!setup.tensorFloat32 || !setup.device || setup.device->target().tensorFloat32) return;
  setup.device = engine::openDevice(options.device, options.threads, true);
  engine::adoptSavedCode(setup);
}

Metadata toPublic(const importers::Metadata& metadata) {
  const auto& [producer, graphName, domain, description, version, properties] = metadata;
  return {producer, graphName, domain, description, version, properties};
}

importers::FileBytes asFile(std::span<const std::byte> bytes) {
  // Loading writes nothing.
  return {{engine::Memory(), const_cast<std::byte*>(bytes.data())}, bytes.size()};
}

engine::Settings settingsOf(const Options& options) {
  const auto warn = [onWarning = options.onWarning](const std::string& message) {
    ops::logWarning("{}", message);
    if (onWarning) onWarning(message);
  };
  return {.precision = operandTypeOf(options.precision),
          .streams = options.streams,
          .stepByStep = options.stepByStep,
          .tune = options.tune,
          .tuneLog = options.onTuningLine,
          .progress = options.onProgress,
          .warn = warn,
          .mostRunBytes = options.mostRunBytes,
          .mayCompile = options.mayCompile,
          .compilesInBackground = options.compileInBackground};
}

importers::Specialisation limitsOf(const Options& options) {
  importers::Specialisation limits;
  for (const auto& [name, ranges] : options.shapes) {
    std::vector<ops::Bounds>& shape = limits.shapes[name];
    for (const Range& range : ranges) {
      if (range.low < 0 || range.low > range.high || range.low >= ops::Bounds::unbounded ||
          (range.low == 0 && range.high > 0)) {
        ops::invalidInput(
            "input \"{}\" cannot have sizes from {} to {}: a range goes up, from 1 or more", name,
            range.low, range.high);
      }
      shape.push_back({range.low, std::min(range.high, ops::Bounds::unbounded)});
    }
  }
  return limits;
}

void checkCount(size_t count, const std::vector<Port>& ports, std::string_view role) {
  if (count != ports.size())
    ops::invalidInput("the model has {} {}s, and {} were given", ports.size(), role, count);
}

void checkType(const Tensor& input, const Port& port) {
  if (input.type() == port.type) return;
  ops::invalidInput("input \"{}\" is {}, and the model's is {}", port.name, nameOf(input.type()),
                    nameOf(port.type));
}

const ops::Tensor& hostTensorOf(const Tensor& tensor) {
  toEngine(tensor.type());  // Refuses strings
  if (tensor.location() == Location::Device) {
    throw Error(ErrorKind::InvalidInput, "the tensor is on a device; Model::copy can fetch it");
  }
  return Access::unwrap(tensor);
}

void checkIsOn(const engine::Device& device, const engine::Device* home) {
  if (device.usesHostMemory())
    ops::invalidInput("a tensor is in a GPU's memory, and the model runs on the CPU");
  if (home != nullptr && home != &device && home->name() != device.name())
    ops::invalidInput("a tensor is on {}, and the model runs on {}", home->name(), device.name());
}

}  // namespace smalti::detail
