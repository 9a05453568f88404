#include "image.h"

#include <elf.h>

#include "installation.h"

namespace gpusim {
namespace {

constexpr u32 kFatbinMagic = 0xba55ed50;

struct FatbinHeader {
  u32 magic;
  u16 version, header_bytes;
  u64 payload_bytes;
};

struct FatbinEntry {
  enum : u16 { Ptx = 1, Cubin = 2 } kind;
  u16 version;
  u32 header_bytes;
  u64 payload_bytes;
  u32 compressed_bytes;
  u32 unused[2];
  u32 architecture;
  u32 name_offset, name_bytes;
  u64 flags;

  bool is_specific() const { return flags & 0x100000; }  // as sm_90a is

  // The driver takes the entry of the highest rank. One of rank 0 does not run on this device.
  u32 rank() const {
    const u32 device = gpusim::architecture();
    const bool runs = kind == Cubin || is_specific() ? architecture == device : architecture <= device;
    return runs && !compressed_bytes ? 2 * architecture + is_specific() : 0;
  }
};

// The `.nv.info` section of a cubin is a list of these, and of the data that follows a `Sized` one.
struct InfoRecord {
  enum : u8 { Sized = 4 } format;
  enum : u8 { RegisterCount = 0x2f } attribute;  // its data: a symbol's index, then the count
  u16 size;
};

void read_register_counts(const char* cubin, Image& image) {
  const auto header = read_as<Elf64_Ehdr>(cubin);
  const auto section = [&](u32 i) {
    return read_as<Elf64_Shdr>(cubin + header.e_shoff + i * header.e_shentsize);
  };
  const auto string = [&](u32 table, u32 offset) { return cubin + section(table).sh_offset + offset; };
  for (u32 i = 0; i < header.e_shnum; ++i) {
    const Elf64_Shdr info = section(i);
    if (std::strcmp(string(header.e_shstrndx, info.sh_name), ".nv.info")) continue;
    const Elf64_Shdr symbols = section(info.sh_link);
    for (const char *at = cubin + info.sh_offset, *end = at + info.sh_size; at < end;) {
      const auto record = read_as<InfoRecord>(at);
      at += sizeof record;
      if (record.format != InfoRecord::Sized) continue;
      if (record.attribute == InfoRecord::RegisterCount) {
        const auto symbol =
            read_as<Elf64_Sym>(cubin + symbols.sh_offset + read_as<u32>(at) * sizeof(Elf64_Sym));
        image.registers[string(symbols.sh_link, symbol.st_name)] = read_as<u32>(at + 4);
      }
      at += record.size;
    }
  }
}

Image read_fatbin(const char* data) {
  const auto header = read_as<FatbinHeader>(data);
  Image image;
  u32 best_ptx = 0, best_cubin = 0;
  for (const char *at = data + header.header_bytes, *end = at + header.payload_bytes; at < end;) {
    const auto entry = read_as<FatbinEntry>(at);
    const char* payload = at + entry.header_bytes;
    if (entry.header_bytes < sizeof entry || payload > end || entry.payload_bytes > u64(end - payload))
      fail(CUDA_ERROR_INVALID_IMAGE, "the fatbin is damaged");
    at = payload + entry.payload_bytes;
    if (entry.kind == FatbinEntry::Cubin && entry.rank() > best_cubin) {
      best_cubin = entry.rank();
      read_register_counts(payload, image);
    } else if (entry.kind == FatbinEntry::Ptx && entry.rank() > best_ptx) {
      best_ptx = entry.rank();
      image.ptx.assign(payload, strnlen(payload, entry.payload_bytes));
    }
  }
  if (!best_ptx)
    fail(CUDA_ERROR_NO_BINARY_FOR_GPU, "the fatbin has no uncompressed PTX for sm_", architecture(),
         " or older (nvcc needs --no-compress)");
  return image;
}

}  // namespace

Image read_image(const void* data) {
  const char* bytes = static_cast<const char*>(data);
  const bool has_magic = strnlen(bytes, 4) == 4;
  if (has_magic && read_as<u32>(bytes) == kFatbinMagic) return read_fatbin(bytes);
  if (has_magic && !std::memcmp(bytes, ELFMAG, SELFMAG))
    fail(CUDA_ERROR_NO_BINARY_FOR_GPU, "a cubin holds no PTX; load a fatbin made with --no-compress, or PTX");
  if (!std::strstr(bytes, ".version"))
    fail(CUDA_ERROR_INVALID_IMAGE, "the image is neither a fatbin nor PTX");
  return {bytes, {}};
}

}  // namespace gpusim
