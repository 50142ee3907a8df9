#include <smalti/smalti.h>

#include <algorithm>
#include <cstdio>

int main(int argc, char** argv) {
  if (argc != 3) return std::puts("usage: classify MODEL.onnx INPUT.npy"), 2;
  smalti::Session session(smalti::Model::load(argv[1]));  // On the GPU, if there is one
  const std::vector<smalti::Tensor> outputs = session.run({smalti::Tensor::read(argv[2])});
  const std::span<float> scores = outputs[0].as<float>();
  std::printf("class %td\n", std::max_element(scores.begin(), scores.end()) - scores.begin());
}
