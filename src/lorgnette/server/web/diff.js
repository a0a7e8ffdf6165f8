// Finds the items that two sequences do not share, by Myers's algorithm.

// Time and memory grow with the square of this number.
const MOST_EDITS = 3000;

/**
 * Returns the indices of the items that only `first` has, and of those that only `second` has.
 * Returns null if there are more than MOST_EDITS of them.
 */
export function diff(first, second) {
  // rounds[edits][i] is the furthest place in `first` that so many edits reach, if i of them
  // remove an item of `first` and the others add one of `second`.
  const rounds = [];
  for (let edits = 0; edits <= MOST_EDITS; edits++) {
    const last = rounds.at(-1);
    const reach = new Int32Array(edits + 1);
    rounds.push(reach);
    for (let removed = 0; removed <= edits; removed++) {
      let x = 0;
      if (last) x = endsWithAddition(last, removed) ? last[removed] : last[removed - 1] + 1;
      let y = placeInSecond(x, edits, removed);
      while (x < first.length && y < second.length && first[x] === second[y]) {
        x++;
        y++;
      }
      reach[removed] = x;
      if (x >= first.length && y >= second.length) return traceBack(rounds, removed);
    }
  }
  return null;
}

function placeInSecond(x, edits, removed) {
  const added = edits - removed;
  return x - removed + added;
}

/** Whether the best path with this many removals comes from the last round by an addition. */
function endsWithAddition(last, removed) {
  if (removed === 0) return true;
  return removed < last.length && last[removed - 1] < last[removed];
}

function traceBack(rounds, removed) {
  const onlyFirst = [];
  const onlySecond = [];
  for (let edits = rounds.length - 2; edits >= 0; edits--) {
    const reach = rounds[edits];
    if (endsWithAddition(reach, removed)) {
      onlySecond.push(placeInSecond(reach[removed], edits, removed));
    } else {
      removed--;
      onlyFirst.push(reach[removed]);
    }
  }
  return { onlyFirst, onlySecond };
}
