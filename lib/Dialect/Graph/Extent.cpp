// The algebra of extents: canonical polynomials, division, and inequalities.

#include "headwater/Dialect/Graph/Extent.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"
#include "llvm/Support/MathExtras.h"
#include "llvm/Support/raw_ostream.h"

#include <algorithm>
#include <cmath>
#include <mutex>

using namespace mlir;
using namespace headwater::graph;
using Kind = ExtentAtom::Kind;

/// Terms with at least one factor, the leading one first.
struct headwater::graph::ExtentPolynomial {
  SmallVector<ExtentTerm> terms;
  std::string text;
};

static int64_t saturate(__int128 value) {
  return static_cast<int64_t>(
      std::clamp<__int128>(value, -INT64_MAX, INT64_MAX));
}

static int64_t multiply(int64_t lhs, int64_t rhs) {
  return saturate(static_cast<__int128>(lhs) * rhs);
}

static int64_t add(int64_t lhs, int64_t rhs) {
  return saturate(static_cast<__int128>(lhs) + rhs);
}

//===----------------------------------------------------------------------===//
// Canonical form
//===----------------------------------------------------------------------===//

template <typename T>
static const T *intern(T value) {
  static std::mutex mutex;
  static llvm::StringMap<T> table;
  std::scoped_lock lock(mutex);
  std::string key = value.text;
  return &table.try_emplace(key, std::move(value)).first->second;
}

static bool precedes(const ExtentAtom *lhs, const ExtentAtom *rhs) {
  return lhs->text < rhs->text;
}

/// The graded lexicographic order, which long division needs.
static bool leads(const ExtentTerm &lhs, const ExtentTerm &rhs) {
  if (lhs.factors.size() != rhs.factors.size())
    return lhs.factors.size() > rhs.factors.size();
  return std::ranges::lexicographical_compare(lhs.factors, rhs.factors,
                                              precedes);
}

static void printTerm(raw_ostream &os, const ExtentTerm &term, bool isFirst) {
  if (term.coefficient < 0)
    os << (isFirst ? "-" : " - ");
  else if (!isFirst)
    os << " + ";
  llvm::ListSeparator times(" * ");
  if (std::abs(term.coefficient) != 1 || term.factors.empty())
    os << times << std::abs(term.coefficient);
  for (const ExtentAtom *atom : term.factors)
    os << times << atom->text;
}

Extent Extent::sum(SmallVector<ExtentTerm> terms) {
  for (ExtentTerm &term : terms)
    llvm::sort(term.factors, precedes);
  llvm::sort(terms, leads);

  Extent result;
  ExtentPolynomial merged;
  for (ExtentTerm &term : terms) {
    if (term.factors.empty())
      result.offset = add(result.offset, term.coefficient);
    else if (merged.terms.empty() ||
             merged.terms.back().factors != term.factors)
      merged.terms.push_back(std::move(term));
    else
      merged.terms.back().coefficient =
          add(merged.terms.back().coefficient, term.coefficient);
  }
  llvm::erase_if(merged.terms, [](auto &term) { return !term.coefficient; });
  if (merged.terms.empty())
    return result;

  llvm::raw_string_ostream os(merged.text);
  for (const ExtentTerm &term : merged.terms)
    printTerm(os, term, &term == merged.terms.begin());
  result.polynomial = intern(std::move(merged));
  return result;
}

/// The terms of `extent`, with the constant one.
static SmallVector<ExtentTerm> getAllTerms(Extent extent) {
  SmallVector<ExtentTerm> terms(extent.getTerms());
  if (extent.getOffset())
    terms.push_back({extent.getOffset(), {}});
  return terms;
}

static std::string quoteIfNeeded(StringRef name) {
  auto isPlain = [](char c) { return llvm::isAlnum(c) || c == '_'; };
  constexpr StringRef reserved[] = {"min", "max", "floordiv", "true", "false"};
  if (!name.empty() && !llvm::isDigit(name[0]) && llvm::all_of(name, isPlain) &&
      !llvm::is_contained(reserved, name))
    return name.str();
  std::string text = "\"";
  llvm::raw_string_ostream os(text);
  llvm::printEscapedString(name, os);
  return text + "\"";
}

Extent Extent::get(const ExtentAtom *atom) { return sum({{1, {atom}}}); }

Extent Extent::symbol(StringRef name) {
  return get(
      intern(ExtentAtom{Kind::Symbol, name.str(), 0, 0, quoteIfNeeded(name)}));
}

Extent Extent::count(StringRef name) {
  return get(intern(
      ExtentAtom{Kind::Count, name.str(), 0, 0, "?" + quoteIfNeeded(name)}));
}

static Extent getCall(Kind kind, StringRef function, Extent lhs, Extent rhs) {
  std::string left = lhs.str(), right = rhs.str();
  if (kind != Kind::FloorDiv && left < right) {
    std::swap(lhs, rhs);
    std::swap(left, right);
  }
  std::string text = (function + "(" + left + ", " + right + ")").str();
  return Extent::get(intern(ExtentAtom{kind, "", lhs, rhs, std::move(text)}));
}

static bool isLeaf(const ExtentAtom *atom) {
  return atom->kind == Kind::Symbol || atom->kind == Kind::Count;
}

ArrayRef<ExtentTerm> Extent::getTerms() const {
  return polynomial ? ArrayRef(polynomial->terms) : ArrayRef<ExtentTerm>();
}

const ExtentAtom *Extent::getAtom() const {
  ArrayRef<ExtentTerm> terms = getTerms();
  if (offset || terms.size() != 1 || terms[0].coefficient != 1 ||
      terms[0].factors.size() != 1)
    return nullptr;
  return terms[0].factors[0];
}

bool Extent::isSymbol() const { return getAtom() && isLeaf(getAtom()); }

std::string Extent::str() const {
  if (!polynomial)
    return std::to_string(offset);
  std::string text = polynomial->text;
  llvm::raw_string_ostream os(text);
  if (offset)
    printTerm(os, {offset, {}}, /*isFirst=*/false);
  return text;
}

//===----------------------------------------------------------------------===//
// Arithmetic
//===----------------------------------------------------------------------===//

namespace headwater::graph {

Extent operator+(Extent lhs, Extent rhs) {
  if (lhs.isConstant())
    std::swap(lhs, rhs);
  if (rhs.isConstant()) {
    lhs.offset = add(lhs.offset, rhs.offset);
    return lhs;
  }
  SmallVector<ExtentTerm> terms = getAllTerms(lhs);
  terms.append(getAllTerms(rhs));
  return Extent::sum(std::move(terms));
}

Extent operator-(Extent lhs, Extent rhs) { return lhs + rhs * -1; }

Extent operator*(Extent lhs, Extent rhs) {
  if (lhs.isConstant() && rhs.isConstant())
    return multiply(lhs.offset, rhs.offset);
  if (lhs == 1 || rhs == 1)
    return lhs == 1 ? rhs : lhs;
  SmallVector<ExtentTerm> terms;
  for (const ExtentTerm &left : getAllTerms(lhs)) {
    for (ExtentTerm &right : getAllTerms(rhs)) {
      right.coefficient = multiply(left.coefficient, right.coefficient);
      right.factors.append(left.factors);
      terms.push_back(std::move(right));
    }
  }
  return Extent::sum(std::move(terms));
}

} // namespace headwater::graph

std::optional<Extent> headwater::graph::exactDiv(Extent lhs, Extent rhs) {
  if (rhs == 0)
    return std::nullopt;
  ExtentTerm divisor = getAllTerms(rhs).front();
  Extent quotient;
  while (lhs != 0) {
    ExtentTerm leading = getAllTerms(lhs).front();
    if (leading.coefficient == INT64_MIN ||
        leading.coefficient % divisor.coefficient)
      return std::nullopt;
    leading.coefficient /= divisor.coefficient;
    for (const ExtentAtom *factor : divisor.factors) {
      auto *found = llvm::find(leading.factors, factor);
      if (found == leading.factors.end())
        return std::nullopt;
      leading.factors.erase(found);
    }
    Extent step = Extent::sum({leading});
    quotient += step;
    lhs -= step * rhs;
  }
  return quotient;
}

static int64_t floorDivide(int64_t lhs, int64_t rhs) {
  if (rhs == 0 || rhs == -1)
    return multiply(lhs, rhs);
  return llvm::divideFloorSigned(lhs, rhs);
}

Extent headwater::graph::floorDiv(Extent lhs, Extent rhs) {
  if (lhs.isConstant() && rhs.isConstant())
    return floorDivide(lhs.getOffset(), rhs.getOffset());
  if (std::optional<Extent> quotient = exactDiv(lhs, rhs))
    return *quotient;
  if (isProvablyAtMost(0, lhs) && isProvablyLess(lhs, rhs))
    return 0;
  int64_t divisor = rhs.getOffset();
  if (!rhs.isConstant() || divisor == 0)
    return getCall(Kind::FloorDiv, "floordiv", lhs, rhs);
  if (divisor < 0)
    return floorDiv(-lhs, -rhs);

  // Whole multiples of the divisor leave the quotient.
  SmallVector<ExtentTerm> whole = {{floorDivide(lhs.getOffset(), divisor), {}}};
  for (const ExtentTerm &term : lhs.getTerms())
    if (term.coefficient % divisor == 0)
      whole.push_back({term.coefficient / divisor, term.factors});
  Extent outside = Extent::sum(std::move(whole));
  Extent inside = lhs - outside * divisor;
  if (inside.isConstant())
    return outside;

  // floordiv(floordiv(x, a) + k, b) = floordiv(x + k * a, a * b)
  const ExtentAtom *inner = (inside - inside.getOffset()).getAtom();
  if (inner && inner->kind == Kind::FloorDiv && isProvablyLess(0, inner->rhs))
    return outside + floorDiv(inner->lhs + inside.getOffset() * inner->rhs,
                              inner->rhs * divisor);
  return outside + getCall(Kind::FloorDiv, "floordiv", inside, rhs);
}

Extent headwater::graph::ceilDiv(Extent lhs, Extent rhs) {
  return floorDiv(lhs + rhs - 1, rhs);
}

Extent headwater::graph::mod(Extent lhs, Extent rhs) {
  return lhs - floorDiv(lhs, rhs) * rhs;
}

Extent headwater::graph::min(Extent lhs, Extent rhs) {
  if (isProvablyAtMost(lhs, rhs))
    return lhs;
  return isProvablyAtMost(rhs, lhs) ? rhs : getCall(Kind::Min, "min", lhs, rhs);
}

Extent headwater::graph::max(Extent lhs, Extent rhs) {
  if (isProvablyAtMost(lhs, rhs))
    return rhs;
  return isProvablyAtMost(rhs, lhs) ? lhs : getCall(Kind::Max, "max", lhs, rhs);
}

Extent headwater::graph::product(ArrayRef<Extent> extents) {
  Extent result = 1;
  for (Extent extent : extents)
    result *= extent;
  return result;
}

//===----------------------------------------------------------------------===//
// Substitution
//===----------------------------------------------------------------------===//

/// Rebuilds the polynomial with `replace(atom)` for each of its own atoms.
static Extent mapAtoms(Extent extent,
                       function_ref<Extent(const ExtentAtom *)> replace) {
  Extent result = extent.getOffset();
  for (const ExtentTerm &term : extent.getTerms()) {
    Extent value = term.coefficient;
    for (const ExtentAtom *atom : term.factors)
      value *= replace(atom);
    result += value;
  }
  return result;
}

Extent Extent::substitute(function_ref<Extent(Extent)> replace) const {
  return mapAtoms(*this, [&](const ExtentAtom *atom) {
    if (isLeaf(atom))
      return replace(get(atom));
    Extent lhs = atom->lhs.substitute(replace);
    Extent rhs = atom->rhs.substitute(replace);
    Extent call = atom->kind == Kind::FloorDiv ? floorDiv(lhs, rhs)
                  : atom->kind == Kind::Min    ? min(lhs, rhs)
                                               : max(lhs, rhs);
    return call.getAtom() && !call.isSymbol() ? replace(call) : call;
  });
}

void Extent::walkSymbols(function_ref<void(Extent)> visit) const {
  for (const ExtentTerm &term : getTerms()) {
    for (const ExtentAtom *atom : term.factors) {
      if (isLeaf(atom))
        visit(get(atom));
      atom->lhs.walkSymbols(visit);
      atom->rhs.walkSymbols(visit);
    }
  }
}

int64_t Extent::evaluate(function_ref<int64_t(StringRef)> lookup) const {
  return mapAtoms(*this,
                  [&](const ExtentAtom *atom) -> Extent {
                    if (isLeaf(atom))
                      return lookup(atom->name);
                    int64_t lhs = atom->lhs.evaluate(lookup);
                    int64_t rhs = atom->rhs.evaluate(lookup);
                    if (atom->kind == Kind::FloorDiv)
                      return floorDivide(lhs, rhs);
                    return atom->kind == Kind::Min ? std::min(lhs, rhs)
                                                   : std::max(lhs, rhs);
                  })
      .getOffset();
}

double Extent::estimate() const {
  // A count is usually a fraction of the product of two axes.
  constexpr double axis = 128, count = axis * axis / 2;
  auto estimateAtom = [](const ExtentAtom *atom) {
    if (isLeaf(atom))
      return atom->kind == Kind::Count ? count : axis;
    double lhs = atom->lhs.estimate(), rhs = atom->rhs.estimate();
    if (atom->kind == Kind::FloorDiv)
      return rhs == 0 ? 0 : std::floor(lhs / rhs);
    return atom->kind == Kind::Min ? std::min(lhs, rhs) : std::max(lhs, rhs);
  };
  auto result = static_cast<double>(offset);
  for (const ExtentTerm &term : getTerms()) {
    auto value = static_cast<double>(term.coefficient);
    for (const ExtentAtom *atom : term.factors)
      value *= estimateAtom(atom);
    result += value;
  }
  return result;
}

//===----------------------------------------------------------------------===//
// Inequalities
//===----------------------------------------------------------------------===//

static bool isNonNegative(Extent extent, unsigned depth);

/// Decides a polynomial of symbols alone.
static bool isNonNegativeInSymbols(Extent extent) {
  // With each symbol counted from its least value, terms are nonnegative, and
  // only the constant can make up for one that is subtracted.
  Extent shifted = mapAtoms(extent, [](const ExtentAtom *atom) {
    return Extent::get(atom) + (atom->kind == Kind::Symbol ? 1 : 0);
  });
  long double least = shifted.getOffset();
  for (const ExtentTerm &term : shifted.getTerms())
    if (term.coefficient < 0)
      least += term.coefficient *
               std::pow<long double>(Extent::kMaxSymbol, term.factors.size());
  return least >= 0;
}

/// Decides `extent` by putting bounds in the place of `call`, one of its atoms.
static bool isNonNegativeByCases(Extent extent, const ExtentAtom *call,
                                 unsigned depth) {
  auto with = [&](Extent value) {
    return mapAtoms(extent, [&](const ExtentAtom *atom) {
      return atom == call ? value : Extent::get(atom);
    });
  };
  auto holds = [&](Extent value) { return isNonNegative(value, depth); };

  // If extent = base + slope * call, a bound on one side of the call will do.
  Extent base = with(0), slope = with(1) - base;
  bool isLinear = base + slope * Extent::get(call) == extent;
  bool rises = isLinear && holds(slope), falls = isLinear && holds(-slope);

  if (call->kind != Kind::FloorDiv) {
    if (call->kind == Kind::Max ? rises : falls)
      return holds(with(call->lhs)) || holds(with(call->rhs));
    return holds(with(call->lhs)) && holds(with(call->rhs));
  }
  // (lhs - rhs + 1) / rhs <= call <= lhs / rhs
  if (!(rises || falls) || !holds(call->rhs - 1))
    return false;
  if (rises && holds(call->lhs) && holds(base))
    return true;
  Extent bound = rises ? call->lhs - call->rhs + 1 : call->lhs;
  return holds(base * call->rhs + slope * bound + call->rhs - 1);
}

static bool isNonNegative(Extent extent, unsigned depth) {
  if (extent.isConstant())
    return extent.getOffset() >= 0;
  // Each call makes several cases, and the same ones come up again and again.
  thread_local llvm::DenseMap<std::pair<Extent, unsigned>, bool> decided;
  for (const ExtentTerm &term : extent.getTerms()) {
    for (const ExtentAtom *atom : term.factors) {
      if (isLeaf(atom))
        continue;
      if (auto known = decided.find({extent, depth}); known != decided.end())
        return known->second;
      bool holds = depth && isNonNegativeByCases(extent, atom, depth - 1);
      return decided[{extent, depth}] = holds;
    }
  }
  return isNonNegativeInSymbols(extent);
}

bool headwater::graph::isProvablyAtMost(Extent lhs, Extent rhs) {
  constexpr unsigned maxCalls = 5;
  return isNonNegative(rhs - lhs, maxCalls);
}

bool headwater::graph::hasCount(Extent extent) {
  bool found = false;
  extent.walkSymbols([&](Extent symbol) {
    found |= symbol.getAtom()->kind == ExtentAtom::Kind::Count;
  });
  return found;
}

std::optional<SmallVector<int64_t>>
headwater::graph::getConstants(ArrayRef<Extent> extents) {
  if (!llvm::all_of(extents, std::mem_fn(&Extent::isConstant)))
    return std::nullopt;
  return llvm::to_vector(
      llvm::map_range(extents, std::mem_fn(&Extent::getOffset)));
}
