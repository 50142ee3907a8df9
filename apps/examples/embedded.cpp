// A program with its model inside. docs/guide/ship.md shows how to build it.

#include <smalti/smalti.h>

#include <algorithm>
#include <iostream>
#include <sstream>

// The assembler puts the file among the program's constants.
asm(R"(
  .pushsection .rodata
  .balign 64
engineStart: .incbin "shapes.smalti"
engineEnd:
  .popsection)");
extern "C" const std::byte engineStart[], engineEnd[];

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: embedded INPUT.npy");
  const smalti::Model model = smalti::Model::borrow({engineStart, engineEnd}, {.threads = 1});
  smalti::Session session(model);
  const std::vector<smalti::Tensor> outputs = session.run({smalti::Tensor::read(argv[1])});

  const std::span<float> scores = outputs[0].as<float>();
  const auto best = std::ranges::max_element(scores) - scores.begin();
  std::istringstream labels(model.notes().at("labels"));
  std::string label;
  for (int line = 0; line <= best; ++line) std::getline(labels, label);
  std::cout << label << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
