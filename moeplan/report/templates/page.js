const config = {
  responsive: true,
  displaylogo: false,
  typesetMath: false, // a name may hold dollar signs
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "resetScale2d"]],
  toImageButtonOptions: { scale: 2 },
};

const drawn = [...document.querySelectorAll(".chart")].map(async (chart) => {
  const { data, layout } = JSON.parse(chart.dataset.figure);
  chart.style.height = `${layout.height}px`;
  return Plotly.newPlot(chart, data, layout, config);
});
Promise.all(drawn).then(() => document.body.classList.add("drawn"));

for (const fold of document.querySelectorAll("details")) {
  fold.addEventListener("toggle", () => {
    if (fold.open) fold.querySelectorAll(".chart").forEach((chart) => Plotly.Plots.resize(chart));
  });
}
