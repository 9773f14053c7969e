// Usage: numadeck_checks [MODELS]. Checks each instruction set, with that many random models.
#include <iostream>

#include "checks/checks.h"

namespace numadeck::checks {
namespace {

int failures = 0;

}  // namespace

void expect(bool holds, const std::string& what) {
  if (!holds && ++failures <= 20) std::cout << "wrong: " << what << std::endl;
}

std::vector<uint32_t> codebook_for(Format format) {
  const bool has_four = format == Format::iq3_s || format == Format::iq3_xxs;
  Random random(0);
  std::vector<uint32_t> entries(block_layout(format).codebook);
  for (uint32_t& entry : entries) {
    for (int shift = 0; shift < 32; shift += has_four ? 8 : 4) {
      entry |= random.between(0, has_four ? 7 : 2) << shift;
    }
  }
  return entries;
}

std::vector<float> Random::normal(size_t count, float spread) {
  std::normal_distribution<float> distribution(0, spread);
  std::vector<float> values(count);
  for (float& value : values) value = distribution(engine_);
  return values;
}

std::vector<uint8_t> Random::rows(Format format, int rows, int columns) {
  const size_t stride = row_bytes(format, columns);
  std::vector<uint8_t> bytes(rows * stride);
  if (is_encodable(format)) {
    for (int row = 0; row < rows; ++row) {
      std::vector<float> values = normal(columns, 0.2f);
      values.resize(columns + 256);
      kernels_for("portable")
          .encode_row(format, values.data(), nullptr, columns, &bytes[row * stride]);
    }
    return bytes;
  }
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(engine_());
  const BlockLayout layout = block_layout(format);
  for (size_t block = 0; block < bytes.size(); block += layout.bytes) {
    for (int i = 0; i < layout.halves; ++i) bytes[block + layout.halves_at + 2 * i + 1] &= 0x87;
    if (format == Format::mxfp4) bytes[block] = 120 + bytes[block] % 4;  // Its exponent.
    if (format == Format::iq1_m) bytes[block + 55] &= 0x8f;
    for (int i = 0; format == Format::nvfp4 && i < 4; ++i) bytes[block + i] &= 0x1f;
  }
  return bytes;
}

}  // namespace numadeck::checks

int main(int argc, char** argv) {
  using namespace numadeck;
  const unsigned models = argc > 1 ? std::stoi(argv[1]) : 10;
  checks::check_pool();
  for (const InstructionSet& set : supported_instruction_sets()) {
    checks::check_kernels(set);
    for (unsigned seed = 0; seed < models; ++seed) {
      checks::check_splitting(set, seed);
      for (unsigned each = 0; each < 10; ++each) checks::check_boundary(set, 10 * seed + each);
    }
    std::cout << "checked " << set.name << std::endl;
  }
  return checks::failures > 0;
}
