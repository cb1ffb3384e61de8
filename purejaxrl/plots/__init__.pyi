from .animation import save_gif as save_gif
from .charts import Band as Band
from .charts import ablation as ablation
from .charts import curves as curves
from .charts import heat_map as heat_map
from .charts import intervals as intervals
from .dilemma_play import dilemma as dilemma
from .grid_values import plot_values as plot_values
