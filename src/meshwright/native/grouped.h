// Shares out the work on rows that are sorted by expert.
#pragma once

#include "threads.h"

namespace meshwright {

struct Group {
  Index expert, start, count;
};

// Calls `task(group)` for each expert that has rows. A small group is the work of one thread; a large one, of all.
template <class Task>
void for_groups(const int32_t* counts, Index num_experts, const Task& task) {
  std::vector<Group> groups;
  Index total = 0;
  for (Index expert = 0; expert < num_experts; total += counts[expert++]) {
    if (counts[expert]) groups.push_back({expert, total, counts[expert]});
  }
  std::sort(groups.begin(), groups.end(), [](const Group& a, const Group& b) { return a.count > b.count; });
  Index first = 0;
  for (; first < Index(groups.size()) && groups[first].count * 2 * Threads::shared().count() > total; ++first) {
    task(groups[first]);
  }
  in_parallel(groups.size() - first, [&](Index index) { task(groups[first + index]); });
}

}  // namespace meshwright
