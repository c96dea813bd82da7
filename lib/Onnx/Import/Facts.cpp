#include "Facts.h"

#include "llvm/ADT/SmallVectorExtras.h"

using namespace llvm;
using namespace headwater;
using namespace headwater::graph;
using namespace headwater::onnx_import;

static bool mentions(Extent extent, Extent atom) {
  bool found = false;
  extent.substitute([&](Extent other) {
    found |= other == atom;
    return other;
  });
  return found;
}

void Facts::declare(Extent symbol) { ages.try_emplace(symbol, ages.size()); }

Extent Facts::simplify(Extent extent) const {
  if (extent.isConstant() || replacements.empty())
    return extent;
  return extent.substitute(
      [&](Extent atom) { return replacements.lookup_or(atom, atom); });
}

Shape Facts::simplify(ArrayRef<Extent> shape) const {
  return map_to_vector<4>(shape, [&](Extent axis) { return simplify(axis); });
}

bool Facts::areEqual(Extent lhs, Extent rhs) const {
  Extent difference = simplify(lhs - rhs);
  return difference == 0 || zeros.contains(difference) ||
         zeros.contains(-difference);
}

// Written in terms of the two, the result would double in length each time.
Extent Facts::join(Extent lhs, Extent rhs) {
  Shape axes;
  for (Extent side : {lhs, rhs})
    axes.append(simplify(joins.lookup_or(side, Shape{side})));
  llvm::sort(axes, [](Extent a, Extent b) { return a.str() < b.str(); });
  axes.erase(llvm::unique(axes), axes.end());

  Extent largest = axes.front(), isFilled = 1;
  for (Extent axis : axes) {
    largest = max(largest, axis);
    isFilled = min(isFilled, axis);
  }
  Extent joined = largest * isFilled;
  joins.try_emplace(joined, std::move(axes));
  return joined;
}

bool Facts::solve(Extent zero) {
  // Counts go first, since only later ops could mention them, then calls such
  // as `min`, and then the symbols that were declared last.
  auto getPriority = [&](Extent atom) {
    size_t age = 0;
    atom.walkSymbols(
        [&](Extent symbol) { age = std::max(age, ages.lookup(symbol)); });
    return std::tuple(hasCount(atom) ? age : 0, !atom.isSymbol(), age);
  };
  std::optional<std::pair<Extent, Extent>> best;
  for (const ExtentTerm &term : zero.getTerms()) {
    if (term.factors.size() != 1)
      continue;
    Extent atom = Extent::get(term.factors[0]);
    std::optional<Extent> scaled = exactDiv(zero, term.coefficient);
    if (!scaled || mentions(*scaled - atom, atom) ||
        (hasCount(zero) && !hasCount(atom)))
      continue;
    if (!best || getPriority(atom) > getPriority(best->first))
      best = {atom, atom - *scaled};
  }
  if (!best)
    return false;
  replacements.insert(*best);
  for (auto &[atom, value] : replacements)
    value = simplify(value);
  return true;
}

bool Facts::add(const Equation &equation) {
  equations.push_back(equation);
  Extent zero = simplify(equation.lhs - equation.rhs);
  if (solve(zero))
    return true;
  if (!zero.isConstant())
    zeros.insert(zero);
  return false;
}

void Facts::truncate(size_t count) {
  if (count == equations.size())
    return;
  std::vector<Equation> kept = std::exchange(equations, {});
  replacements.clear();
  zeros.clear();
  for (const Equation &equation : ArrayRef(kept).take_front(count))
    add(equation);
}
