const axis = { gridcolor: "#e3e7ee", zeroline: false, zerolinecolor: "#7b8494", automargin: true };
const touch = matchMedia("(pointer: coarse)").matches;
const theme = {
  font: { family: "system-ui, sans-serif", size: 12, color: "#4a5361" },
  margin: { l: 48, r: 8, t: 8, b: 24 },
  legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
  hovermode: "x unified",
  dragmode: touch ? false : "zoom", // a finger on a chart must still scroll the page
  xaxis: { ...axis, showgrid: false, ticks: "outside", tickcolor: "#c8ceda" },
  yaxis: axis,
};

function draw(figure) {
  const { data, layout } = JSON.parse(figure.querySelector("script").textContent);
  const config = { responsive: true, displayModeBar: false };
  return Plotly.newPlot(figure.querySelector(".chart"), data, { template: { layout: theme }, ...layout }, config);
}

for (const select of document.querySelectorAll("select")) {
  const figures = select.parentElement.querySelectorAll("figure");
  select.selectedIndex = 0;
  select.onchange = () => {
    figures.forEach((figure, index) => (figure.hidden = index !== select.selectedIndex));
    draw(figures[select.selectedIndex]);
  };
}

(async () => {
  for (const figure of document.querySelectorAll("figure:not([hidden])")) {
    await draw(figure);
    await new Promise((resume) => setTimeout(resume)); // lets the page paint and scroll meanwhile
  }
  document.body.dataset.drawn = "all";
})();
