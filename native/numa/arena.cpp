#include "numa/arena.h"

#include <sys/mman.h>

#include <new>
#include <stdexcept>

#include "numa/system.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes) ((void)(address), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION ASAN_POISON_MEMORY_REGION
#endif

namespace numadeck {

void forbid(const void* address, size_t bytes) { ASAN_POISON_MEMORY_REGION(address, bytes); }

Arena::Arena(size_t bytes, int node) : size_(bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  if (bytes > SIZE_MAX / 2) throw std::bad_alloc();
  mapped_ = bytes + kHugePage + kGuardBytes;
  mapping_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  data_ = reinterpret_cast<uint8_t*>(round_up(reinterpret_cast<size_t>(mapping_), kHugePage));
  binding_error_ = system::bind_memory(mapping_, mapped_, node);
  system::advise_huge_pages(data_, bytes);
  forbid(data_ + bytes, kGuardBytes);
}

Arena::~Arena() {
  ASAN_UNPOISON_MEMORY_REGION(mapping_, mapped_);
  munmap(mapping_, mapped_);
}

uint8_t* Arena::take(size_t bytes) {
  if (bytes > size_ || round_up(bytes, kCacheLine) > size_ - taken_) {
    throw std::invalid_argument("the plan reserved too little memory on a shard");
  }
  uint8_t* start = data_ + taken_;
  taken_ += round_up(bytes, kCacheLine);
  return start;
}

}  // namespace numadeck
