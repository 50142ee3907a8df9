#include <gtest/gtest.h>
#include <onnx/defs/parser.h>

#include <cstdlib>
#include <fstream>

#include "importers/script/script.h"
#include "ops/reference/interpreter.h"
#include "tests/importers/support.h"
#include "tests/support/temporary_folder.h"

namespace smalti::internal::importers {
namespace {

namespace fs = std::filesystem;

constexpr float weights[] = {1.5, -2};
const std::string_view weightBytes(reinterpret_cast<const char*>(weights), sizeof weights);

/// A serialised model whose output is two floats of external data.
std::string externalModel(const std::string& location, int64_t offset = 0) {
  const std::string text =
      fmt::format(R"(<ir_version: 10, opset_import: ["": 20]> g () => (float[2] y)
      <float[2] w = ["location": "{}", "offset": "{}", "length": "8"]> {{ y = Identity(w) }})",
                  location, offset);
  onnx::ModelProto model;
  EXPECT_TRUE(onnx::OnnxParser::Parse(model, text).IsOK());
  return model.SerializeAsString();
}

class Files : public tests::InTemporaryFolder {
 protected:
  static void expectWeights(const fs::path& model) {
    const Graph graph = OnnxModel::fromFile(model).toGraph();
    const Tensor output = interpret(graph, {}).at(0);
    EXPECT_EQ(output.realAt(0), weights[0]);
    EXPECT_EQ(output.realAt(1), weights[1]);
  }

  static void expectRefusal(const fs::path& model, std::string_view reason) {
    const std::string error = errorOf([&] { OnnxModel::fromFile(model).toGraph(); });
    EXPECT_TRUE(error.starts_with("invalid: " + model.string() + ": ")) << error;
    EXPECT_NE(error.find(reason), std::string::npos) << error;
  }
};

TEST_F(Files, SaysWhatAFileIsInsteadOfAModel) {
  const std::string model = externalModel("w.bin");
  expectRefusal(folder / "absent.onnx", "No such file");
  expectRefusal(folder, "a folder");
  expectRefusal(write("m.onnx", ""), "the file is empty");
  expectRefusal(write("m.onnx", "version https://git-lfs.github.com/spec/v1\n"), "git lfs pull");
  expectRefusal(write("m.onnx", "\n<!DOCTYPE html>"), "a web page");
  expectRefusal(write("m.onnx", "PK\x03\x04"), "PyTorch checkpoint");
  expectRefusal(write("m.onnx", "\xEF\xBB\xBF<html>"), "a web page");
  expectRefusal(write("m.onnx", "Entry not found\n"), R"(text, which starts "Entry not found")");
  expectRefusal(write("m.onnx", "\xFE\xED"), "not an ONNX model");
  expectRefusal(write("m.onnx", "\x08", int64_t{1} << 31), "at most 2 GB");
  expectRefusal(write("m.onnxtxt", "hello, world"), "text syntax");
  expectRefusal(write("m.onnxtxt", std::string(100000, '(')), "nest more than 100 deep");
  for (size_t length = 1; length < model.size() - 6; ++length) {
    expectRefusal(write("m.onnx", model.substr(0, length)), "truncated");
  }
}

TEST_F(Files, ReadsTextHoweverItWasSaved) {
  for (const char* end : {"\n", "\r\n", "\r"}) {
    expectWeights(write(
        "M.ONNXTXT",
        fmt::format(
            "\xEF\xBB\xBF# A note{}{}", end,
            R"(<ir_version: 10, opset_import: ["": 20]> g () => (float[2] y) <float[2] y = {1.5, -2}> {})")));
  }
  expectRefusal(write("m.onnxtxt", "\xFF\xFE<"), "saved as UTF-8");
}

TEST_F(Files, ReadsExternalDataAtAnyOffset) {
  for (const int64_t offset : {int64_t{0}, int64_t{3}, int64_t{5} << 30}) {
    write("data/w.bin", weightBytes, offset);
    expectWeights(write("m.onnx", externalModel("data/w.bin", offset)));
  }
}

TEST_F(Files, SaysWhatIsWrongWithExternalData) {
  const fs::path model = write("m.onnx", externalModel("w.bin"));
  expectRefusal(model, "belongs beside the model");
  write("w.bin", "1234");
  expectRefusal(model, "it has 4 bytes, and 8 are needed");
  write("w.bin", "version https://git-lfs.github.com/spec/v1\n");
  expectRefusal(model, "Git LFS pointer");
}

TEST_F(Files, ConfinesExternalDataToTheModelsFolder) {
  const fs::path outside = write("private.bin", weightBytes);
  expectRefusal(write("model/m.onnx", externalModel("../private.bin")),
                "inside the model's folder");
  expectRefusal(write("model/m.onnx", externalModel(outside.string())),
                "inside the model's folder");
  fs::create_symlink(outside, folder / "model/link.bin");
  expectRefusal(write("model/m.onnx", externalModel("link.bin")), "outside the model's folder");
}

TEST_F(Files, FollowsTheLinksOfAHuggingFaceCache) {
  write("blobs/1a", externalModel("model.onnx_data"));
  write("blobs/2b", weightBytes);
  const fs::path snapshot = folder / "snapshots/main";
  fs::create_directories(snapshot);
  fs::create_symlink("../../blobs/1a", snapshot / "model.onnx");
  fs::create_symlink("../../blobs/2b", snapshot / "model.onnx_data");
  expectWeights(snapshot / "model.onnx");
}

TEST_F(Files, ReadsTensorsFromTypedFields) {
  onnx::TensorProto proto;
  ASSERT_TRUE(onnx::OnnxParser::Parse(proto, "int8[2] t {-3, 4}").IsOK());
  StringTable strings;
  const fs::path file = write("t.pb", proto.SerializeAsString());
  const Tensor tensor = readValueProto(file, false, false, strings).tensors.at(0).first;
  EXPECT_EQ(tensor.type(), ElementType::Int8);
  EXPECT_EQ(tensor.integerAt(0), -3);
  EXPECT_EQ(tensor.integerAt(1), 4);
}

}  // namespace
}  // namespace smalti::internal::importers
