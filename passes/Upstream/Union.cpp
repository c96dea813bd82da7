// Unions of windows and indices, and estimates of their size.

#include "Union.h"

using namespace mlir;
using namespace headwater::graph;
using namespace headwater::upstream;

/// Each run is one more copy to make, so a union has at most this many.
static constexpr size_t kMaxRuns = 8;

static double estimateRunShare(const Run &run, Extent positions) {
  SmallVector<Extent> known;
  positions.walkSymbols([&](Extent symbol) { known.push_back(symbol); });
  bool isUnrelated = false, isData = false;
  run.count.walkSymbols([&](Extent symbol) {
    if (llvm::is_contained(known, symbol))
      return;
    isUnrelated = true;
    isData |= hasCount(symbol);
  });
  double share = run.count.estimate() / std::max(positions.estimate(), 1.0);
  // A size that has nothing to do with the axis is taken to be half of it,
  // unless it looks like that of a lookup, which reads rows many times.
  if (isUnrelated && (!run.index || isData || share <= 1))
    return 0.5;
  // A window may be short of the axis at sizes other than the typical ones.
  if (!run.index && run.count != positions && share >= 1)
    return kSliver;
  return std::max(share, 0.0);
}

double headwater::upstream::estimateShare(const Cut &cut) {
  double share = 0;
  for (const Run &run : cut.runs)
    share += estimateRunShare(run, countPositions(cut.axes));
  return share;
}

double headwater::upstream::estimateShare(ArrayRef<Cut> selection) {
  double share = 1;
  for (const Cut &cut : selection)
    share *= estimateShare(cut);
  return share;
}

bool headwater::upstream::isDistinct(const Cut &cut) {
  for (auto [place, run] : llvm::enumerate(cut.runs)) {
    if (run.index && (run.count != 1 || cut.runs.size() > 1))
      return false;
    for (const Run &other : ArrayRef(cut.runs).take_front(place))
      if (!isProvablyAtMost(other.getEnd(), run.getBegin()) &&
          !isProvablyAtMost(run.getEnd(), other.getBegin()))
        return false;
  }
  return true;
}

/// The shortest window that contains two others.
static std::optional<Run> getHull(const Run &lhs, const Run &rhs) {
  // An empty window with another step has no meaningful ends.
  for (const Run *run : {&lhs, &rhs})
    if (run->index || (run->step != 1 && !isProvablyLess(0, run->count)))
      return std::nullopt;
  Extent begin = min(lhs.getBegin(), rhs.getBegin());
  return Run{begin, max(lhs.getEnd(), rhs.getEnd()) - begin};
}

/// Adds `run`, merged with each window that it meets. Once there is no room for
/// another run, windows merge across gaps too.
static void addRun(Runs &runs, Run run) {
  if (findRun(runs, run))
    return;
  bool isFull = runs.size() == kMaxRuns;
  llvm::erase_if(runs, [&](const Run &other) {
    std::optional<Run> hull = getHull(run, other);
    if (!hull || (!isFull && hull->count.estimate() >
                                 (run.count + other.count).estimate()))
      return false;
    run = *hull;
    return true;
  });
  runs.push_back(run);
}

std::optional<Cut> headwater::upstream::unite(ArrayRef<const Cut *> cuts) {
  Cut all = *cuts.front();
  for (const Cut *cut : cuts.drop_front()) {
    all.ready = std::max(all.ready, cut->ready);
    for (const Run &run : cut->runs) {
      addRun(all.runs, run);
      if (all.runs.size() > kMaxRuns)
        return std::nullopt;
    }
  }
  for (const Cut *cut : cuts)
    for (const Run &run : cut->runs)
      if (!findRun(all.runs, run))
        return std::nullopt;
  if (estimateShare(all) >= 1)
    return std::nullopt;
  return all;
}
