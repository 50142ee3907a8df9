// The instructions that need RE2 or the image codecs, which libsmalti-runtime leaves out.

#include <re2/re2.h>

#include "engine/images/decode_image.h"
#include "engine/runtime/host_ops/host_steps.h"
#include "engine/support/text.h"

namespace smalti::internal::engine {
namespace {

/// As ONNX specifies, a damaged file gives no pixels.
Tensor pixelsOf(const Tensor& file, int channels) {
  if (file.type() != ElementType::UInt8 || file.shape().size() != 1)
    invalidInput("the input cannot be {}{}", nameOf(file.type()), listOf(file.shape()));
  const std::string_view bytes(reinterpret_cast<const char*>(file.data()), file.bytes());
  try {
    return withChannels(decodeImage(bytes, Depth::Bytes).pixels, channels);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::InvalidInput) throw;
    return {ElementType::UInt8, {0, 0, channels}};
  }
}

/// As ONNX's reference does, it takes the pixels as they are stored, whatever EXIF says.
HostStep decoder(const Instruction& instruction) {
  const std::string format = instruction.text("pixel_format");
  if (!format.empty() && format != "RGB" && format != "BGR" && format != "Grayscale")
    invalidInput("pixel_format cannot be \"{}\"", format);
  return [format](Contents& inputs, Workspace& workspace) -> Contents {
    const Tensor image =
        pixelsOf(workspace.onHost(datumOf(inputs[0])), format == "Grayscale" ? 1 : 3);
    const std::span<uint8_t> samples = image.as<uint8_t>();
    for (size_t i = 0; i < samples.size() && format == "BGR"; i += 3)
      std::swap(samples[i], samples[i + 2]);
    return {Datum{image, false, {.varyingSizes = 0b11}}};
  };
}

HostStep matcher(const Instruction& instruction) {
  const auto pattern = std::make_shared<const RE2>(instruction.text("pattern"), RE2::Quiet);
  if (!pattern->ok()) invalidInput("the pattern is not valid: {}", pattern->error());
  return [pattern](Contents& inputs, Workspace& workspace) -> Contents {
    const Datum& texts = datumOf(inputs[0]);
    const Tensor matches(ElementType::Bool, Tensor(texts.tensor).shape());
    std::ranges::transform(workspace.stringsOf(texts), matches.as<bool>().begin(),
                           [&](const std::string& text) { return RE2::FullMatch(text, *pattern); });
    return {Datum{matches}};
  };
}

}  // namespace

HostStep libraryStep(const Instruction& instruction) {
  return instruction.opcode == Opcode::ImageDecoder ? decoder(instruction) : matcher(instruction);
}

}  // namespace smalti::internal::engine
