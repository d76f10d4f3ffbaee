// The load over time, in total and for each thread, summed into the bars of the timeline.

class Load {
  /**
   * @param {Profile} profile
   * @param {Uint8Array} passes 1 for each sample to include
   * @param {Uint8Array | null} matched 1 for each sample that the search matches
   * @param {number} bucketsPerBar
   */
  constructor(profile, passes, matched, bucketsPerBar) {
    const {summary: {bucketCount, stepMs}, events, eventWeights, samples, threads} = profile;
    this.profile = profile;
    this.bucketsPerBar = bucketsPerBar;
    this.barCount = Math.ceil(bucketCount / bucketsPerBar);
    // All values are weights per bucket.
    this.total = new Float32Array(this.barCount);
    this.matched = new Float32Array(this.barCount);
    /** @type {Float32Array[]} sparse, indexed by the values of `profile.threads` */
    this.byThread = [];

    /** @type {number[]} */
    const limitByThread = [];
    for (let event = 0; event < events.length; event++) {
      const sample = events.sample[event], thread = threads.valueBySample[sample];
      if (!passes[sample]) continue;
      const bars = (this.byThread[thread] ??= new Float32Array(this.barCount));
      limitByThread[thread] ??= profile.isTimed && !profile.view.concurrent && samples.tid[sample] ?
          stepMs * 1e6 :
          Infinity;
      this.addEvent(bars, event, eventWeights[event]);
      if (matched?.[sample]) this.addEvent(this.matched, event, eventWeights[event]);
    }
    // Timer jitter can put more samples in a bar than one thread has time for.
    this.byThread.forEach((bars, thread) => bars.forEach((weight, bar) => {
      this.total[bar] += bars[bar] = Math.min(weight, limitByThread[thread]);
    }));
    this.matched = this.matched.map((weight, bar) => Math.min(weight, this.total[bar]));
  }

  /**
   * Returns the buckets that `event` covers, which may be fractional. A periodic sample is spread
   * over its period; otherwise the bars would alias with the sampling timer.
   * @param {number} event
   */
  getExtent(event) {
    const {profile} = this, {bucket, count, sample, value} = profile.events;
    if (!profile.isTimed || profile.isInterval(sample[event]))
      return [profile.getFirstBucket(event), bucket[event] + 1];
    const radius = Math.max(value[event] / count[event] / (profile.summary.stepMs * 1e6), 1) / 2;
    return [bucket[event] + 0.5 - radius, bucket[event] + 0.5 + radius];
  }

  /** @param {Float32Array} bars @param {number} event @param {number} weight */
  addEvent(bars, event, weight) {
    const size = this.bucketsPerBar, [from, to] = this.getExtent(event);
    const end = Math.min(to, this.profile.summary.bucketCount);
    for (let bar = Math.max(Math.floor(from / size), 0); bar * size < end; bar++) {
      const overlap = Math.min(end, (bar + 1) * size) - Math.max(from, bar * size);
      bars[bar] += (weight * overlap) / (to - from) / size;
    }
  }
}
