#include <linux/futex.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <climits>
#include <cstdint>

#include "numa/system.h"

namespace numadeck::system {
namespace {

constexpr int kBindPolicy = 2;  // MPOL_BIND; its header belongs to libnuma.
constexpr int kMaskBits = 8192;
constexpr int kWordBits = 8 * sizeof(unsigned long);
using Mask = std::array<unsigned long, kMaskBits / kWordBits>;

std::error_code result_of(long status) { return {status < 0 ? errno : 0, std::generic_category()}; }

bool add_to(Mask& mask, int id) {
  if (id < 0 || id >= kMaskBits) return false;
  mask[id / kWordBits] |= 1UL << (id % kWordBits);
  return true;
}

}  // namespace

std::error_code bind_memory(void* address, size_t bytes, int node) {
  Mask mask{};
  if (!add_to(mask, node)) return std::make_error_code(std::errc::invalid_argument);
  return result_of(syscall(SYS_mbind, address, bytes, kBindPolicy, mask.data(), kMaskBits, 0));
}

void advise_huge_pages(void* address, size_t bytes) { madvise(address, bytes, MADV_HUGEPAGE); }

std::map<int, size_t> page_nodes(const void* address, size_t bytes) {
  constexpr size_t kPagesPerCall = 1024;
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t first = reinterpret_cast<uintptr_t>(address), last = first + bytes;
  std::map<int, size_t> found;
  std::array<uintptr_t, kPagesPerCall> pages;
  std::array<int, kPagesPerCall> nodes;
  for (uintptr_t next = first / page * page; next < last;) {
    size_t count = 0;
    for (; count < kPagesPerCall && next < last; next += page) pages[count++] = next;
    if (auto error =
            result_of(syscall(SYS_move_pages, 0, count, pages.data(), nullptr, nodes.data(), 0))) {
      throw std::system_error(error, "move_pages");
    }
    for (size_t i = 0; i < count; ++i) {
      found[std::max(nodes[i], kAbsent)] +=
          std::min(pages[i] + page, last) - std::max(pages[i], first);
    }
  }
  return found;
}

std::error_code set_affinity(const std::vector<int>& cpus, int thread) {
  Mask mask{};
  for (int cpu : cpus) {
    if (!add_to(mask, cpu)) return std::make_error_code(std::errc::invalid_argument);
  }
  return result_of(syscall(SYS_sched_setaffinity, thread, sizeof mask, mask.data()));
}

std::vector<int> affinity() {
  Mask mask{};
  std::vector<int> cpus;
  if (syscall(SYS_sched_getaffinity, 0, sizeof mask, mask.data()) < 0) return cpus;
  for (size_t word = 0; word < mask.size(); ++word) {
    for (unsigned long bits = mask[word]; bits; bits &= bits - 1) {
      cpus.push_back(static_cast<int>(word) * kWordBits + std::countr_zero(bits));
    }
  }
  return cpus;
}

int current_cpu() { return sched_getcpu(); }

int thread_id() { return static_cast<int>(syscall(SYS_gettid)); }

void sleep_while(const std::atomic<uint32_t>& word, uint32_t value) {
  syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, nullptr, nullptr, 0);
}

void wake_all(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace numadeck::system
