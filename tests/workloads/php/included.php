<?php
// The `require` and `eval` scenarios of scenarios.php.

Shop\spin();
eval("\n\nShop\\spin();");
