// The seam between the engine and the operating system's NUMA and scheduling calls.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <system_error>
#include <vector>

namespace numadeck::system {

// Binds pages that have not been touched yet.
std::error_code bind_memory(void* address, size_t bytes, int node);
void advise_huge_pages(void* address, size_t bytes);

inline constexpr int kAbsent = -1;
// Bytes of the range on each node, as the kernel counts them. Throws std::system_error.
std::map<int, size_t> page_nodes(const void* address, size_t bytes);

// These concern the calling thread, unless given the id of another. Where there is no answer, it
// is empty or -1.
std::error_code set_affinity(const std::vector<int>& cpus, int thread = 0);
std::vector<int> affinity();
int current_cpu();
int thread_id();

// Sleeps until `wake_all`, unless `word` no longer holds `value`. May return early.
void sleep_while(const std::atomic<uint32_t>& word, uint32_t value);
void wake_all(std::atomic<uint32_t>& word);

}  // namespace numadeck::system
