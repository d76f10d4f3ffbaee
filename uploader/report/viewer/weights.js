// Sums the weights of the selected samples, by node and by function.

/** @typedef {[number, number]} Buckets a half-open range of bucket indices */
/** @typedef {{now: number, base: number}} Pair */

/** The count and the weight of each sample within a time range. */
class SampleWeights {
  /** @param {Profile} profile @param {Buckets | null} range null for the entire recording */
  constructor(profile, range) {
    if (profile.view.snapshot) range = null;  // the page has no earlier snapshots
    this.range = range;
    this.counts = profile.samples.count;
    this.weights = profile.sampleWeights;
    if (!range) return;

    // The base of --diff has no timestamps, so it is retained entirely.
    const {samples: {baseline}, events: {bucket, sample, count, length}, eventWeights} = profile;
    const [from, to] = range;
    const counts = (this.counts = this.counts.map((n, i) => n * baseline[i]));
    const weights = (this.weights = this.weights.map((weight, i) => weight * baseline[i]));
    for (let i = 0; i < length; i++) {
      if (bucket[i] < from) continue;
      const first = profile.getFirstBucket(i), end = bucket[i] + 1;
      if (first >= to) continue;
      counts[sample[i]] += count[i];
      weights[sample[i]] +=
          eventWeights[i] * (Math.min(end, to) - Math.max(first, from)) / (end - first);
    }
  }
}

/** The weights of one side, by node and by function. */
class Side {
  /**
   * @param {CallTree} tree
   * @param {Uint8Array} passes
   * @param {SampleWeights} inRange
   * @param {number} baseline 1 for the base samples from --diff
   */
  constructor(tree, passes, inRange, baseline) {
    const {summary, samples, functions} = tree.profile, {counts, weights, range} = inRange;
    const {startMs, endMs} = summary.sides[baseline];
    const [from, to] =
        baseline ? [] : range?.map((b) => summary.originMs + b * summary.stepMs) ?? [];
    this.inRange = inRange;
    this.baseline = baseline;
    this.startMs = Math.max(startMs, from ?? 0);
    this.durationMs = Math.max(0, Math.min(endMs || Infinity, to ?? endMs) - this.startMs);
    this.count = 0;
    this.self = new Float64Array(tree.length);
    for (let i = 0; i < samples.length; i++) {
      if (!passes[i] || samples.baseline[i] !== baseline) continue;
      this.self[tree.leaves[i]] += weights[i];
      this.count += counts[i];
    }

    this.total = this.self.slice();
    this.functionSelf = new Float64Array(functions.length);
    this.functionTotal = new Float64Array(functions.length);
    this.accumulateTotals(tree);
  }

  /** @param {CallTree} tree */
  accumulateTotals({parent, length, functionByNode, outermost}) {
    const {self, total, functionSelf, functionTotal} = this;
    for (let node = length - 1; node > 0; node--) {
      if (!total[node]) continue;
      total[parent[node]] += total[node];
      functionSelf[functionByNode[node]] += self[node];
      if (outermost[node]) functionTotal[functionByNode[node]] += total[node];
    }
  }
}

/** The weights of the current side and, in a comparison, of the base. */
class Weights {
  /**
   * @param {CallTree} tree
   * @param {Uint8Array} passes
   * @param {SampleWeights} inRange
   * @param {SampleWeights | null} inBaseRange
   * @param {string | number} scaling one of SCALINGS, or the factor for the base
   */
  constructor(tree, passes, inRange, inBaseRange, scaling) {
    this.tree = tree;
    this.profile = tree.profile;
    this.passes = passes;
    this.now = new Side(tree, passes, inRange, 0);
    this.base = this.profile.summary.comparing ?
        new Side(tree, passes, inRange, 1) :
        inBaseRange && inRange.range && new Side(tree, passes, inBaseRange, 0);
    this.scale = typeof scaling === "number" ? scaling : this.computeScale(scaling) || 1;
  }

  /** @param {string} scaling */
  computeScale(scaling) {
    const {now, base, profile: {summary: {comparing, sides: [{startMs, endMs}]}}} = this;
    if (scaling === "duration") return now.durationMs / (base?.durationMs || NaN);
    if (scaling === "total") return now.total[0] / (base?.total[0] || NaN);
    // A fraction of the recording is compared with the same fraction of the base of --diff.
    return comparing && now.inRange.range ? now.durationMs / (endMs - startMs || NaN) : 1;
  }

  /**
   * Returns the weights of the samples for which `subset` is 1, with the same scale.
   * @param {Uint8Array} subset
   */
  restrictTo(subset) {
    return new Weights(this.tree, intersectMasks(this.passes, subset), this.now.inRange,
        this.base?.inRange ?? null, this.scale);
  }

  /**
   * Calls `visit` with the count of each selected sample, on both sides.
   * @param {(sample: number, count: number) => void} visit
   */
  forEachSample(visit) {
    const {passes, profile: {samples}} = this;
    for (const {inRange: {counts}, baseline} of this.base ? [this.now, this.base] : [this.now])
      for (let i = 0; i < passes.length; i++)
        if (passes[i] && samples.baseline[i] === baseline) visit(i, counts[i]);
  }

  /**
   * @param {"self" | "total" | "functionSelf" | "functionTotal"} column
   * @param {Iterable<number>} rows
   * @returns {Pair}
   */
  sum(column, rows) {
    const now = this.now[column], base = this.base?.[column];
    const pair = {now: 0, base: 0};
    for (const row of rows) {
      pair.now += now[row];
      if (base) pair.base += base[row] * this.scale;
    }
    return pair;
  }

  /**
   * "1.20 s (12.0%)", or "1.00 s → 1.20 s (+20.0%)".
   * @param {Pair} pair
   */
  describe({now, base}) {
    const shown = formatWeight(this.profile, now);
    if (!this.base) return `${shown} (${formatPercent(now, this.now.total[0])})`;
    return `${formatWeight(this.profile, base)} → ${shown} (${formatRelativeChange(now, base)})`;
  }
}

/** @param {Uint8Array} left @param {Uint8Array} right */
function intersectMasks(left, right) {
  const result = left.slice();
  for (let i = 0; i < result.length; i++) result[i] &= right[i];
  return result;
}
