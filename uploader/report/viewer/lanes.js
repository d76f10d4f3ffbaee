// A lane for each thread under the timeline, shaded by that thread's load.

const LANES_MAX = 200;

class Lanes {
  /** @param {Profile} profile @param {(thread: string) => void} onChoose */
  constructor(profile, onChoose) {
    this.profile = profile;
    this.onChoose = onChoose;
    this.element = byId("lane-list");
    /** @type {{thread: number, canvas: HTMLCanvasElement}[]} */
    this.lanes = [];
  }

  /**
   * Lists the threads that pass the filters, heaviest first, with their weights in the range.
   * @param {Uint8Array} passes
   * @param {SampleWeights} inRange
   */
  show(passes, inRange) {
    const {profile} = this, {threads, samples, sampleWeights} = profile;
    /** @type {Map<number, number>} */
    const overall = new Map(), selected = new Map();
    for (let i = 0; i < passes.length; i++) {
      if (!passes[i] || samples.baseline[i]) continue;
      addWeight(overall, threads.valueBySample[i], sampleWeights[i]);
      addWeight(selected, threads.valueBySample[i], inRange.weights[i]);
    }
    this.lanes = sortByWeight(overall).slice(0, LANES_MAX).map(([
      thread
    ]) => ({thread, canvas: document.createElement("canvas")}));
    const omittedCount = overall.size - this.lanes.length;
    this.element.replaceChildren(...this.lanes.map(({thread, canvas}) => {
      const name = threads.values.keys[thread];
      const button = createElement("button", "", createElement("span", "", name),
          createElement("span", "quiet", formatWeight(profile, selected.get(thread) ?? 0)));
      button.title = `${name}: click to filter by this thread, or to clear the filter`;
      button.onclick = () => this.onChoose(name);
      return createElement("div", "", canvas, button);
    }),
        omittedCount ?
            createElement("p", "quiet", `and ${formatCount(omittedCount)} lighter threads`) :
            "");
  }

  /** @param {Timeline} timeline @param {Load} load */
  draw(timeline, load) {
    if (!this.lanes.length) return;
    // Sizes are read once: a read after resizing a canvas would force a layout for each lane.
    const {clientWidth: width, clientHeight: height} = this.lanes[0].canvas;
    const warm = getThemeColour("warm"), track = getThemeColour("page");
    const edges = timeline.getBarEdges(load), range = timeline.range;
    const full = this.profile.isTimed && !this.profile.view.concurrent ?
        this.profile.summary.stepMs * 1e6 :
        load.byThread.reduce((peak, bars) => Math.max(peak, ...bars), 0);
    for (const {thread, canvas} of this.lanes) {
      const context = startDrawing(canvas, width, height);
      context.fillStyle = track;
      context.fillRect(edges[0], 2, edges[load.barCount] - edges[0], height - 4);
      context.fillStyle = warm;
      load.byThread[thread]?.forEach((weight, bar) => {
        if (!weight) return;
        const bucket = (bar + 0.5) * load.bucketsPerBar;
        const isDimmed = range && (bucket < range[0] || bucket >= range[1]);
        context.globalAlpha = (0.2 + 0.8 * Math.min(weight / full, 1)) * (isDimmed ? 0.35 : 1);
        context.fillRect(edges[bar], 2, edges[bar + 1] - edges[bar], height - 4);
      });
    }
  }
}
