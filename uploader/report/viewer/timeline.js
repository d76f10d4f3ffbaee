// The timeline: a chart of load over time, in which the user selects a range.

const AXIS_HEIGHT = 20;
const TIMELINE_MARGIN = 10;
const LANE_LABEL_WIDTH = 190;  // at most 40% of the width; style.css has the same values
const BAR_WIDTH_MIN = 5;
const PERIODS_PER_BAR = 4;  // fewer would alias with the sampling period
const TICK_STEPS_MS = [
  1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 10e3, 30e3, 60e3, 120e3, 300e3, 600e3, 1800e3,
  3600e3, 7200e3, 21600e3, 43200e3, 86400e3
];
const DAY_MS = 86400e3;

class Timeline {
  /**
   * @param {Profile} profile
   * @param {Lanes} lanes
   * @param {(range: Buckets | null, gesture: string | null) => void} onRange
   * @param {() => void} onDragEnd
   */
  constructor(profile, lanes, onRange, onDragEnd) {
    this.profile = profile;
    this.lanes = lanes;
    this.onRange = onRange;
    this.count = profile.summary.bucketCount;
    this.canvas = /** @type {HTMLCanvasElement} */ (byId("timeline"));
    this.canvas.hidden = !this.count;
    /** @type {{passes: Uint8Array, matched: Uint8Array | null} | null} */
    this.samples = null;
    /** @type {Load | null} for `samples`, at the last bar width */
    this.load = null;
    /** @type {Buckets | null} */
    this.range = null;
    /** @type {Buckets | null} */
    this.baseRange = null;
    /** @type {number | null} x coordinate at the start of the drag */
    this.anchorX = null;
    this.left = this.bucketWidth = 0;

    /** @param {PointerEvent} event */
    const getX = (event) => event.clientX - this.canvas.getBoundingClientRect().left;
    this.canvas.onpointerdown = lanes.element.onpointerdown = (event) => {
      if (!(event.target instanceof HTMLCanvasElement)) return;
      this.anchorX = getX(event);
      this.canvas.setPointerCapture(event.pointerId);
    };
    this.canvas.onpointermove = (event) => this.drag(getX(event), false);
    this.canvas.onpointerup = (event) => this.drag(getX(event), true);
    this.canvas.onlostpointercapture = () => {
      this.anchorX = null;
      onDragEnd();
    };
    this.canvas.onkeydown = (event) => this.handleKey(event);
    new ResizeObserver(() => this.draw()).observe(this.canvas);
  }

  /** @param {Uint8Array} passes @param {Matches | null} matches */
  setSamples(passes, matches) {
    this.samples = {passes, matched: matches?.samples ?? null};
    this.load = null;
  }

  /** @param {Buckets | null} range @param {Buckets | null} baseRange */
  show(range, baseRange) {
    this.range = range;
    this.baseRange = baseRange;
    this.draw();
  }

  /** @param {number} bucket */
  getBucketX(bucket) {
    return this.left + bucket * this.bucketWidth;
  }

  /** @param {Load} load @returns {number[]} the x coordinate of each bar, and of the last one's end */
  getBarEdges({barCount, bucketsPerBar}) {
    return Array.from({length: barCount + 1},
        (_, bar) => Math.round(this.getBucketX(Math.min(bar * bucketsPerBar, this.count))));
  }

  draw() {
    const {profile, samples, canvas: {clientWidth}} = this, {periodMs, stepMs} = profile.summary;
    if (!clientWidth || !samples) return;
    const hasLanes = !this.lanes.element.hidden;
    this.left = TIMELINE_MARGIN + (hasLanes ? Math.min(LANE_LABEL_WIDTH, 0.4 * clientWidth) : 0);
    this.bucketWidth = Math.max(clientWidth - this.left - TIMELINE_MARGIN, 1) / this.count;
    const size = Math.ceil(
        Math.max(BAR_WIDTH_MIN / this.bucketWidth, (PERIODS_PER_BAR * periodMs) / stepMs, 1));
    if (this.load?.bucketsPerBar !== size)
      this.load = new Load(profile, samples.passes, samples.matched, size);
    if (hasLanes) this.lanes.draw(this, this.load);

    const context = startDrawing(this.canvas), height = this.canvas.clientHeight - AXIS_HEIGHT;
    context.font = "11px system-ui, sans-serif";
    const peak = this.drawBars(context, height, this.load);
    if (this.range) {
      context.globalAlpha = 0.65;
      context.fillStyle = getThemeColour("card");
      context.fillRect(0, 0, this.getBucketX(this.range[0]), height);
      context.fillRect(this.getBucketX(this.range[1]), 0, this.canvas.clientWidth, height);
      context.globalAlpha = 1;
    }
    if (this.baseRange) this.drawRange(context, this.baseRange, height, "quiet", "before");
    if (this.range)
      this.drawRange(context, this.range, height, "accent", this.baseRange ? "after" : "");
    this.drawAxis(context, height, peak);
  }

  /**
   * @param {CanvasRenderingContext2D} context
   * @param {number} height
   * @param {Load} load
   * @returns {number} the weight per bucket of the tallest bar
   */
  drawBars(context, height, load) {
    const peak = Math.max(...load.total), edges = this.getBarEdges(load);
    for (const [colour, weights] of Object.entries({warm: load.total, match: load.matched})) {
      context.fillStyle = getThemeColour(colour);
      weights.forEach((weight, bar) => {
        const barHeight = weight && Math.max(1, ((height - 16) * weight) / peak);
        context.fillRect(
            edges[bar], height - barHeight, edges[bar + 1] - edges[bar] - 1, barHeight);
      });
    }
    return peak;
  }

  /**
   * @param {CanvasRenderingContext2D} context
   * @param {Buckets} range
   * @param {number} height
   * @param {string} colour
   * @param {string} caption
   */
  drawRange(context, [from, to], height, colour, caption) {
    const left = this.getBucketX(from), width = this.getBucketX(to) - left;
    context.fillStyle = getThemeColour(colour);
    context.globalAlpha = 0.1;
    context.fillRect(left, 0, width, height);
    context.globalAlpha = 1;
    for (const x of [left, left + width]) context.fillRect(x - 1, 0, 2, height);
    context.fillText(caption, left + width - context.measureText(caption).width - 5, 8);
  }

  /** @param {CanvasRenderingContext2D} context @param {number} height @param {number} peak */
  drawAxis(context, height, peak) {
    const {originMs, stepMs} = this.profile.summary, {isTimed, view} = this.profile;
    const minTickMs = (110 * stepMs) / this.bucketWidth;
    const tick =
        TICK_STEPS_MS.find((step) => step >= minTickMs) ?? Math.ceil(minTickMs / DAY_MS) * DAY_MS;
    const zoneMs = new Date(originMs).getTimezoneOffset() * 60e3;
    context.fillStyle = getThemeColour("quiet");
    const busy = `${(peak / stepMs / 1e6).toFixed(2)} ${
        view.periodic       ? "CPUs" :
            view.concurrent ? "goroutines" :
                              "threads"}`;
    const rate = `${formatWeight(this.profile, peak / stepMs * 1e3)} per second`;
    byId("peak").textContent =
        view.snapshot ? "last snapshot of each process" : `peak ${isTimed ? busy : rate}`;

    const first = Math.ceil((originMs - zoneMs) / tick) * tick + zoneMs;
    for (let ms = first; ms < originMs + this.count * stepMs; ms += tick) {
      const x = Math.round(this.getBucketX((ms - originMs) / stepMs));
      const text = (ms - zoneMs) % DAY_MS ? formatClock(ms, tick) : formatLocalIso(ms).slice(0, 10);
      context.fillRect(x, height, 1, 5);
      if (x + context.measureText(text).width + 4 < this.canvas.clientWidth)
        context.fillText(text, x + 4, height + AXIS_HEIGHT / 2 + 1);
    }
  }

  /**
   * A click without a drag clears the range.
   * @param {number} x
   * @param {boolean} final
   */
  drag(x, final) {
    const anchorX = this.anchorX;
    if (anchorX === null) return;
    if (final) this.anchorX = null;
    if (Math.abs(x - anchorX) < 3) {
      if (final) this.onRange(null, null);
      return;
    }
    const [left, right] = [Math.min(x, anchorX), Math.max(x, anchorX)].map(
        (edge) => Math.round((edge - this.left) / this.bucketWidth));
    const from = clamp(left, 0, this.count - 1);
    this.onRange([from, clamp(right, from + 1, this.count)], "drag");
  }

  /** @param {KeyboardEvent} event */
  handleKey(event) {
    if (event.key === "Escape") this.onRange(null, null);
    const direction = {ArrowLeft: -1, ArrowRight: 1}[event.key];
    if (!direction || event.altKey) return;
    event.preventDefault();
    if (!this.range) return this.onRange([0, Math.ceil(this.count / 10)], "range keys");

    const [from, to] = this.range, step = direction * Math.ceil(this.count / 100);
    const shift = clamp(step, -from, this.count - to);
    this.onRange(event.shiftKey ? [from, clamp(to + step, from + 1, this.count)] :
                                  [from + shift, to + shift],
        "range keys");
  }
}
