// Turns numbers, times and text into what the page shows.

const MINUTE_MS = 60_000;
const DAY_MS = 86_400_000;

/** Returns a function that formats a number with these options of `Intl.NumberFormat`, and NaN as "none". */
function numberFormat(options) {
  const format = new Intl.NumberFormat("en-US", { signDisplay: "negative", ...options });
  return (value) => (Number.isNaN(value) ? "none" : format.format(value));
}

const TWO_DECIMALS = { minimumFractionDigits: 2, maximumFractionDigits: 2 };
const withCents = numberFormat(TWO_DECIMALS);
const whole = numberFormat({ maximumFractionDigits: 0 });
const compact = numberFormat({ notation: "compact", maximumSignificantDigits: 3 });
const twoDigits = numberFormat({ minimumSignificantDigits: 2, maximumSignificantDigits: 2 });
const sevenDigits = numberFormat({ maximumSignificantDigits: 7 });

/**
 * Formats money. A large amount loses its decimals and a huge one gets an exponent, since eight digits are stored.
 * Less than a cent, such as the cost of a wide portfolio's small fill, keeps two significant digits.
 */
function money(value) {
  const size = Math.abs(value);
  if (size >= 1e8) return value.toExponential(6);
  if (size > 0 && size < 0.01) return twoDigits(value);
  return size >= 1e6 ? whole(value) : withCents(value);
}

/** Formats a price or a number of units, which may be tiny. */
function quantity(value) {
  return Math.abs(value) >= 1e6 ? money(value) : sevenDigits(value);
}

// For each kind of number, how a tooltip shows it, and the d3 format of an axis' ticks.
const FORMATS = {
  money: { text: money, ticks: "" },
  percent: { text: numberFormat({ style: "percent", ...TWO_DECIMALS }), ticks: ",.2~%" },
  weight: { text: numberFormat({ style: "percent", signDisplay: "exceptZero", ...TWO_DECIMALS }), ticks: ",.2~%" },
  ratio: { text: withCents, ticks: "" },
  signed: { text: numberFormat({ maximumSignificantDigits: 5, signDisplay: "exceptZero" }), ticks: "" },
};

/** Returns a clock time as Plotly takes it. It must be text, since Plotly would move a number into the reader's zone. */
function plotTime(clockMs) {
  return new Date(clockMs).toISOString().slice(0, -1);
}

/** Returns text with its HTML escaped, since Plotly would obey tags and links in a label. */
function plainText(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

/** Returns a new element. Any children that are strings become text, never markup. */
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** Returns a short line, or a `mark` such as "▲", in one of the page's named colours. */
function swatch(colourName, mark = "") {
  const made = element("i", mark ? "mark" : "swatch", mark);
  made.style.color = `var(--${colourName})`;
  return made;
}
