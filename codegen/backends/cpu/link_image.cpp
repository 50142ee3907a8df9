#include "codegen/backends/cpu/link_image.h"

#include <elf.h>

#include <cstring>
#include <vector>

#include "ops/support/error.h"

namespace smalti::internal::codegen {
namespace {

constexpr uint64_t page = 4096;

template <class Entry>
std::vector<Entry> tableAt(std::string_view object, size_t offset, size_t bytes) {
  std::vector<Entry> table(bytes / sizeof(Entry));
  SMALTI_CHECK(offset + bytes <= object.size());
  std::memcpy(table.data(), object.data() + offset, bytes);
  return table;
}

/// The `word` that lies at `place` in the image, once it refers to `target` there.
uint32_t relocated(uint32_t word, uint32_t type, uint64_t place, uint64_t target) {
  const auto withinPage = [&](int unit) { return word | target % page / unit << 10; };
  switch (type) {
    case R_X86_64_PC32:
    case R_AARCH64_PREL32: return target - place;
    case R_AARCH64_ADR_PREL_PG_HI21: {
      const uint32_t pages = target / page - place / page;
      return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5;
    }
    case R_AARCH64_ADD_ABS_LO12_NC:
    case R_AARCH64_LDST8_ABS_LO12_NC: return withinPage(1);
    case R_AARCH64_LDST16_ABS_LO12_NC: return withinPage(2);
    case R_AARCH64_LDST32_ABS_LO12_NC: return withinPage(4);
    case R_AARCH64_LDST64_ABS_LO12_NC: return withinPage(8);
    case R_AARCH64_LDST128_ABS_LO12_NC: return withinPage(16);
    default: ops::internalError("a kernel has a relocation of type {}", type);
  }
}

}  // namespace

std::string linkImage(std::string_view object) {
  const Elf64_Ehdr header = tableAt<Elf64_Ehdr>(object, 0, sizeof(Elf64_Ehdr))[0];
  const auto sections =
      tableAt<Elf64_Shdr>(object, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
  std::string image;
  std::vector<uint64_t> starts;
  for (const Elf64_Shdr& section : sections) {
    const bool isLoaded = (section.sh_flags & SHF_ALLOC) != 0;
    while (isLoaded && section.sh_addralign > 1 && image.size() % section.sh_addralign != 0)
      image += '\0';
    starts.push_back(image.size());
    if (!isLoaded) continue;
    const bool isCode = (section.sh_flags & SHF_EXECINSTR) != 0;
    SMALTI_CHECK(isCode == image.empty() && (section.sh_flags & SHF_WRITE) == 0);
    image += object.substr(section.sh_offset, section.sh_size);
  }
  for (const Elf64_Shdr& section : sections) {
    if (section.sh_type != SHT_RELA) continue;
    const Elf64_Shdr& symbolTable = sections.at(section.sh_link);
    const auto symbols = tableAt<Elf64_Sym>(object, symbolTable.sh_offset, symbolTable.sh_size);
    for (const Elf64_Rela& it : tableAt<Elf64_Rela>(object, section.sh_offset, section.sh_size)) {
      const Elf64_Sym& symbol = symbols.at(ELF64_R_SYM(it.r_info));
      if (symbol.st_shndx == SHN_UNDEF) {
        ops::internalError("a kernel calls {}",
                           &object[sections.at(symbolTable.sh_link).sh_offset + symbol.st_name]);
      }
      const uint64_t place = starts.at(section.sh_info) + it.r_offset;
      const uint32_t word =
          relocated(tableAt<uint32_t>(image, place, sizeof(uint32_t))[0], ELF64_R_TYPE(it.r_info),
                    place, starts.at(symbol.st_shndx) + symbol.st_value + it.r_addend);
      std::memcpy(&image[place], &word, sizeof word);
    }
  }
  return image;
}

}  // namespace smalti::internal::codegen
