// Systems without NUMA calls: one unbound node.
#include "numa/system.h"

namespace numadeck::system {
namespace {

std::error_code unsupported() { return std::make_error_code(std::errc::function_not_supported); }

}  // namespace

std::error_code bind_memory(void*, size_t, int) { return unsupported(); }

void advise_huge_pages(void*, size_t) {}

std::map<int, size_t> page_nodes(const void*, size_t) {
  throw std::system_error(unsupported(), "move_pages");
}

std::error_code set_affinity(const std::vector<int>&, int) { return unsupported(); }

std::vector<int> affinity() { return {}; }

int current_cpu() { return -1; }

int thread_id() { return -1; }

void sleep_while(const std::atomic<uint32_t>& word, uint32_t value) { word.wait(value); }

void wake_all(std::atomic<uint32_t>& word) { word.notify_all(); }

}  // namespace numadeck::system
